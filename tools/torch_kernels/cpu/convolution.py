"""Dense convolution on a CPU: by Winograd's method, or as a matmul in floats or in int8."""

import dataclasses

from torch_kernels.cpu import winograd
from torch_kernels.cpu.int8_matmul import INT8_SCHEDULE, int8_matmul
from torch_kernels.cpu.kernel import Cpu
from torch_kernels.cpu.matmul import Tiling, default_schedule, knob_choices, tiled_matmul
from torch_kernels.ir import Method, Value
from torch_kernels.ir.im2col import Convolution
from torch_kernels.ir.schedules import Schedule
from torch_kernels.ir.sizes import prod
from torch_kernels.ir.values import channels_last
from torch_kernels.quant.activations import WORD, quantize
from torch_kernels.quant.policy import can_use_int8, in_precision


def convolve(method: Method, cpu: Cpu, convolution: Convolution) -> Value:
    schedule = _schedule(method, cpu, convolution)
    if schedule["winograd"]:
        return winograd.convolve(method, cpu, convolution, schedule)
    x, filters = convolution.x, convolution.filters
    matrices = in_precision(method, convolution.filter_matrices(method))
    has_whole_words = convolution.groups == 1 or filters.shape[1] % WORD == 0
    if has_whole_words and can_use_int8(method, matrices, prod(filters.shape[1:])):
        x = method.contiguous(x, order := channels_last(x.rank))
        padded = convolution.window.padded(method, x, convolution.out.shape[2:]).permute(order)
        image = quantize(method, x.permute(order), 1, padded)
        left = dataclasses.replace(image, words=convolution.windows(image.words))
        loops = int8_matmul(method, cpu, left, matrices, 1, schedule, lambda at: at[1:2])
    else:
        windows = convolution.windows(convolution.padded_image(method))
        loops = tiled_matmul(method, cpu, windows, matrices, 1, Tiling.of(schedule, cpu))
    return convolution.result(method, loops)


def _schedule(method: Method, cpu: Cpu, convolution: Convolution) -> Schedule:
    options, columns = method.options, convolution.out.shape[1] // convolution.groups
    sizes = winograd.tile_sizes(method, cpu, convolution)
    default = default_schedule(cpu, method.ranges.typical(columns))
    default["winograd"] = winograd.default_tile(method, sizes, convolution)
    if options.quantize and default["winograd"] < 4:
        default |= INT8_SCHEDULE
    if options.precision or options.quantize:
        # Each tile size rounds different numbers, and tuning must not change the results.
        sizes = [default["winograd"]]
    return method.scheduler.choose({**knob_choices(cpu), "winograd": sizes}, default)
