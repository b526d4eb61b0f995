"""Two passes that Numba's compiler lacks."""

from typing import Any

from numba.core import compiler_machinery, ir, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin


def _integer_choice(comparison: str) -> Any:
    def choose(a: int, b: int) -> int:
        raise NotImplementedError

    class Typing(AbstractTemplate):
        key = choose

        def generic(self, args: Any, kws: Any) -> Any:
            if all(isinstance(each, types.Integer) and each.signed for each in args):  # type: ignore[attr-defined]
                return types.int64(types.int64, types.int64)

    infer_global(choose, types.Function(Typing))

    @lower_builtin(choose, types.int64, types.int64)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.icmp_signed(comparison, *args), *args)

    return choose


_CHOICES = {"min": _integer_choice("<"), "max": _integer_choice(">")}


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class ChooseBetweenIntegers(compiler_machinery.FunctionPass):
    """A kernel's `min` and `max` take two integers. Numba's own are slow to compile."""

    _name = "jitreplay_choose_between_integers"

    def __init__(self) -> None:  # Numba declares it abstract
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for step in block.find_insts(ir.Assign):
                if isinstance(step.value, ir.Global) and step.value.name in _CHOICES:
                    step.value.value = _CHOICES[step.value.name]
        return True


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=True)
class RefuseWidening(compiler_machinery.AnalysisPass):
    """A variable that is given both integers and floats would hold floats, and silently round an id or an address."""

    _name = "jitreplay_refuse_widening"

    def __init__(self) -> None:  # Numba declares it abstract
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for step in block.find_insts(ir.Assign):
                name = step.target.name
                if isinstance(state.typemap[name], types.Float) and _is_integer(state, step.value):
                    raise TypeError(f"{name} in {state.func_id.func_name}() is given both integers and floats")
        return False


def _is_integer(state: Any, value: Any) -> bool:
    if isinstance(value, ir.Var):
        return isinstance(state.typemap[value.name], types.Integer)
    if isinstance(value, ir.Expr):
        return isinstance(getattr(state.calltypes.get(value), "return_type", None), types.Integer)
    return isinstance(getattr(value, "value", None), int)
