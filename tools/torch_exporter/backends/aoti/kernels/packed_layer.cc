// The function that Inductor's code calls for a layer with packed weights. See packed_layers.py.

#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cmath>

#include "depthwise.h"
#include "direct.h"
#include "winograd.h"

namespace {

float* data_of(AtenTensorHandle tensor) {
  void* data = nullptr;
  if (tensor) aoti_torch_get_data_ptr(tensor, &data);
  return static_cast<float*>(data);
}

int64_t length_of(AtenTensorHandle tensor, int64_t axis) {
  int64_t length;
  aoti_torch_get_size(tensor, axis, &length);
  return length;
}

// malloc gives large blocks back to the system, so each call faults them in again. NumPy does this
// too.
void prefer_huge_pages(float* start, int64_t count) {
  constexpr uintptr_t kPage = 4096, kFewestBytes = 4 << 20;
  const uintptr_t bytes = count * sizeof(float), skipped = -uintptr_t(start) % kPage;
  if (bytes < kFewestBytes) return;
  madvise(reinterpret_cast<char*>(start) + skipped, (bytes - skipped) / kPage * kPage,
          MADV_HUGEPAGE);
}

}  // namespace

// Images are channels-last, and all else is contiguous. A linear layer has 0 taps.
extern "C" __attribute__((visibility("hidden"))) AOTITorchError aoti_torch_cpu_packed_layer(
    AtenTensorHandle out, AtenTensorHandle x, AtenTensorHandle weights, AtenTensorHandle bias,
    AtenTensorHandle norm_weight, AtenTensorHandle norm_bias, AtenTensorHandle mean,
    AtenTensorHandle variance, AtenTensorHandle residual, int64_t given, int64_t groups,
    int64_t is_depthwise, int64_t taps_y, int64_t taps_x, int64_t stride_y, int64_t stride_x,
    int64_t padding_y, int64_t padding_x, int64_t dilation_y, int64_t dilation_x,
    int64_t activation, double low, double high, double epsilon) {
  int64_t count;
  aoti_torch_get_numel(out, &count);
  if (count == 0) return AOTI_TORCH_SUCCESS;
  // Each bit of `given` says whether one of the optional tensors is there.
  for (AtenTensorHandle* each : {&bias, &norm_weight, &norm_bias, &mean, &variance, &residual}) {
    if (given % 2 == 0) *each = nullptr;
    given /= 2;
  }

  Layer layer{data_of(x), data_of(weights), data_of(residual)};
  layer.out = data_of(out), layer.groups = groups;
  prefer_huge_pages(layer.out, count);
  layer.activation = Activation(activation), layer.low = low, layer.high = high;
  layer.inputs = length_of(x, taps_y ? 1 : -1), layer.outputs = length_of(out, taps_y ? 1 : -1);
  layer.down = layer.across = {1, 1, 1, 1, 0, 1};
  if (taps_y) {
    layer.down = {length_of(x, 2), length_of(out, 2), taps_y, stride_y, padding_y, dilation_y};
    layer.across = {length_of(x, 3), length_of(out, 3), taps_x, stride_x, padding_x, dilation_x};
  }
  layer.batch = count / layer.outputs / layer.down.outputs / layer.across.outputs;

  const int64_t padded = layer.outputs + kLanes;
  const std::unique_ptr<float[]> constants(new float[2 * padded + layer.inputs]());
  float *scale = constants.get(), *shift = scale + padded;
  layer.scale = scale, layer.shift = shift, layer.zeros = shift + padded;
  const float *biases = data_of(bias), *means = data_of(mean), *variances = data_of(variance);
  const float *factors = data_of(norm_weight), *offsets = data_of(norm_bias);
  for (int64_t n = 0; n < layer.outputs; ++n) scale[n] = 1;
  if (biases) std::memcpy(shift, biases, layer.outputs * sizeof(float));
  for (int64_t n = 0; means && n < layer.outputs; ++n) {
    scale[n] = (factors ? factors[n] : 1) / std::sqrt(variances[n] + float(epsilon));
    shift[n] = (shift[n] - means[n]) * scale[n] + (offsets ? offsets[n] : 0);
  }

  if (is_depthwise) {
    convolve_depthwise(layer);
  } else if (const Winograd winograd(layer); winograd.is_faster()) {
    winograd.run();
  } else {
    convolve_directly(layer);
  }
  return AOTI_TORCH_SUCCESS;
}
