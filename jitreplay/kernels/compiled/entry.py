"""The one way from a user's compiled code into a buffer or a tree.

That code only describes its arguments, in a table on its stack, and runs `enter`. The method's route then does the call
under the lock that Python's calls take. Where there is no route yet, or it declines, Python does the call, or raises.
"""

from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.compiler.tasks import run_at
from jitreplay.kernels.interpreter import Interpreter
from jitreplay.kernels.intrinsics.objects import (
    add_reference,
    address_of,
    as_address,
    call_object,
    clear_error,
    drop_reference,
    ensure_gil,
    fetch_error,
    list_item,
    new_integer,
    new_tuple,
    normalize_error,
    restore_gil,
    run_signal_handlers,
    set_attribute,
    set_tuple_item,
    tuple_item,
)
from jitreplay.kernels.intrinsics.primitives import int64s_at, local_ints, start_of, word_at
from jitreplay.kernels.values import convert_numbers

# A call's table starts with the number of its method and that of its arguments.
METHOD, COUNT, HEADER = range(3)

# Each argument then has these words: its first item's address, its dtype's code or 0 for None, its rank, and the
# address of its shape, which its strides follow. A number has rank 0. A result is a last argument, to be written.
DATA, CODE, RANK, AXES, RECORD = range(5)

# The items of a route: a task that takes a call's table and says whether it did the call, and its lock's methods.
TASK, ACQUIRE, RELEASE = range(3)


class Link(Struct):
    routes: object  # a list, with a tuple or None for each method
    none: object
    ask_python: object  # takes the address of a call's table
    failures: object  # a `threading.local`, which is given the error of a call that failed
    attribute: object  # under this name


@helper
def count_arguments(call: int) -> int:
    return word_at(call, COUNT)


@helper
def argument_of(call: int, index: int) -> Int64Array:
    return int64s_at(call + 8 * (HEADER + RECORD * index), RECORD)


@helper
def count_items(argument: Int64Array) -> int:
    count = 1
    for axis in range(argument[RANK]):
        count *= word_at(argument[AXES], axis)
    return count


@helper
def has_shape(argument: Int64Array, shape: Int64Array) -> bool:
    if argument[RANK] != len(shape):
        return False
    is_same = True
    for axis in range(len(shape)):
        is_same &= word_at(argument[AXES], axis) == shape[axis]
    return is_same


@helper
def shape_of(argument: Int64Array) -> Int64Array:
    return int64s_at(argument[AXES], argument[RANK])


@kernel
def read_argument(python: Interpreter, argument: Int64Array, wanted: int, room: ByteArray) -> int:
    """The address of an argument's numbers, in order and in the wanted dtype, or 0. It is `room`'s if they moved."""
    rank, code, axes = argument[RANK], argument[CODE], argument[AXES]
    size, count, is_in_order = python.sizes[code], 1, True
    for axis in range(rank - 1, -1, -1):
        is_in_order &= (word_at(axes, axis) == 1) | (word_at(axes, rank + axis) == count * size)
        count *= word_at(axes, axis)
    if is_in_order & (code == wanted) & (count > 0):
        return argument[DATA]
    if (count > len(room)) | (count * python.sizes[wanted] > len(room)):
        return 0
    run, stride, done = count, size, 0
    if not is_in_order:
        run, stride = word_at(axes, rank - 1), word_at(axes, 2 * rank - 1)
    while done < count:
        source, rest, axis = argument[DATA], done, rank - 1
        while rest > 0:
            source += rest % word_at(axes, axis) * word_at(axes, rank + axis)
            rest //= word_at(axes, axis)
            axis -= 1
        if not convert_numbers(python, source, stride, code, start_of(room) + done * python.sizes[wanted], wanted, run):
            return 0
        done += run
    return start_of(room)


@helper
def _take_route(link: Link, call: int) -> int:
    """Returns 1 if the call is done, 0 if it is left to Python, and -1 if the wait for the lock raised."""
    routes, method = address_of(link.routes), word_at(call, METHOD)
    route, outcome = list_item(routes, method), -1
    if route == address_of(link.none):
        return 0
    add_reference(route)  # other threads run during a wait or a long gather, and may close the buffer
    taken = call_object(tuple_item(route, ACQUIRE), 0)
    if taken:
        outcome = run_at(as_address(tuple_item(route, TASK)), call) if list_item(routes, method) == route else 0
        drop_reference(call_object(tuple_item(route, RELEASE), 0))
    drop_reference(taken)
    drop_reference(route)
    return outcome


@helper
def _ask_python(link: Link, call: int) -> bool:
    arguments, address, result = new_tuple(1), new_integer(call), 0
    if (arguments != 0) & (address != 0):
        set_tuple_item(arguments, 0, address)
        result = call_object(address_of(link.ask_python), arguments)
    else:
        drop_reference(address)
    drop_reference(arguments)
    drop_reference(result)
    return result != 0


@helper
def _set_error_aside(link: Link) -> None:
    """Compiled code may catch the failure and go on, so Python's error can't stay set."""
    error = local_ints()
    kind, value, traceback = start_of(error), start_of(error) + 8, start_of(error) + 16
    fetch_error(kind, value, traceback)
    normalize_error(kind, value, traceback)
    if set_attribute(address_of(link.failures), address_of(link.attribute), error[1]):
        clear_error()
    for i in range(3):
        drop_reference(error[i])


@kernel
def enter(link: Link, call: int) -> int:
    """Returns whether the call was done. The caller needn't hold the GIL."""
    state = ensure_gil()
    outcome = -1 if run_signal_handlers() else _take_route(link, call)
    is_done = outcome > 0 or (outcome == 0 and _ask_python(link, call))
    if not is_done:
        _set_error_aside(link)
    restore_gil(state)
    return is_done
