// The kernels as TensorFlow ops. `binding.py` gives them their shapes and gradients.
#include <initializer_list>

#include "batch_norm.h"
#include "op_call.h"
#include "tensorflow/c/ops.h"
#include "winograd.h"

namespace {

Convolution convolution_of(const Dimensions& x, const Dimensions& filter, const Attributes& node) {
  require(x.size() == 4 && filter.size() == 4, "The images and the filter need four axes.");
  require(filter[0] == filter[1] && filter[2] == x[3], "The filter does not fit the images.");
  require(filter[3] % kLine == 0, "The output channels must be a multiple of 16.");
  const Index size = filter[0], stride = node.stride;
  const auto outputs = [&](Index length) {
    return ceil_div(node.same_padding ? length : length - size + 1, stride);
  };
  const auto padding = [&](Index length) {
    return std::max<Index>((outputs(length) - 1) * stride + size - length, 0) / 2;
  };
  require(std::min({x[0], outputs(x[1]), outputs(x[2]), size, x[3], filter[3]}) > 0,
          "The convolution is empty.");
  return {x[0],      x[1], x[2],   x[3],          outputs(x[1]), outputs(x[2]),
          filter[3], size, stride, padding(x[1]), padding(x[2])};
}

Dimensions result_of(const Convolution& conv) {
  return {conv.images, conv.out_height, conv.out_width, conv.outputs};
}

batch_norm::Shape matrix_of(const Dimensions& x) {
  require(x.size() == 4 && x[3] % kLine == 0, "The images' channels must be a multiple of 16.");
  require(*std::min_element(x.begin(), x.end()) > 0, "The batch is empty.");
  return {x[0] * x[1] * x[2], x[3]};
}

batch_norm::Statistics statistics_of(OpCall& call, Index channels) {
  return {call.input<float>(1, {channels}), call.input<float>(2, {channels}),
          call.input<float>(3, {channels}), call.attributes.epsilon};
}

template <class T>
void convolve(OpCall& call) {
  const Dimensions images = call.dimensions(0), weights = call.dimensions(1);
  const Convolution conv = convolution_of(images, weights, call.attributes);
  const T* x = call.input<T>(0, images);
  float* filter = call.input<float>(1, weights);
  T* y = call.output<T>(0, result_of(conv));
  if (winograd::is_faster(conv)) winograd::forward(conv, x, filter, y, call.resources);
  else direct::forward(conv, x, filter, y, call.resources);
}

template <class T>
void convolve_backward(OpCall& call) {
  const Dimensions images = call.dimensions(0), weights = call.dimensions(1);
  const Convolution conv = convolution_of(images, weights, call.attributes);
  const bool wants_dx = call.attributes.input_gradient;
  require(!wants_dx || conv.inputs % kLine == 0, "The input channels must be a multiple of 16.");
  const T *x = call.input<T>(0, images), *dy = call.input<T>(2, result_of(conv));
  const float* filter = call.input<float>(1, weights);
  T* dx = call.output<T>(0, wants_dx ? images : Dimensions{0});
  float* dfilter = call.output<float>(1, weights);
  if (!wants_dx) dx = nullptr;
  if (dx && winograd::is_faster(conv))
    winograd::backward(conv, x, filter, dy, dx, dfilter, call.resources);
  else
    direct::backward(conv, x, filter, dy, dx, dfilter, call.resources);
}

template <class T>
void moments(OpCall& call) {
  const Dimensions images = call.dimensions(0);
  const batch_norm::Shape shape = matrix_of(images);
  batch_norm::moments(shape, call.input<T>(0, images), call.output<float>(0, {shape.channels}),
                      call.output<float>(1, {shape.channels}), call.resources);
}

template <class T>
void normalize(OpCall& call) {
  const Dimensions images = call.dimensions(0);
  const batch_norm::Shape shape = matrix_of(images);
  require(call.input_count() <= 6, "There can be only one shortcut.");
  const T* shortcut = call.input_count() == 6 ? call.input<T>(5, images) : nullptr;
  batch_norm::forward(shape, call.input<T>(0, images), statistics_of(call, shape.channels),
                      call.input<float>(4, {shape.channels}), shortcut, call.attributes.relu,
                      call.output<T>(0, images), call.resources);
}

template <class T>
void normalize_backward(OpCall& call) {
  const Dimensions images = call.dimensions(0);
  const batch_norm::Shape shape = matrix_of(images);
  require(call.output_count() <= 4, "There can be only one shortcut.");
  T* dshortcut = call.output_count() == 4 ? call.output<T>(3, images) : nullptr;
  batch_norm::backward(shape, call.input<T>(0, images), statistics_of(call, shape.channels),
                       call.input<T>(4, images), call.input<T>(5, images), call.attributes.relu,
                       call.output<T>(0, images), call.output<float>(1, {shape.channels}),
                       call.output<float>(2, {shape.channels}), dshortcut, call.resources);
}

using Specs = std::initializer_list<const char*>;

template <void (*kKernel)(OpCall&)>
void register_kernel(const char* name, TF_DataType type) {
  TF_KernelBuilder* builder = TF_NewKernelBuilder(
      name, "CPU", [](TF_OpKernelConstruction* node) -> void* { return new Attributes(node); },
      [](void* node, TF_OpKernelContext* context) {
        OpCall(context, *static_cast<Attributes*>(node)).run(kKernel);
      },
      [](void* node) { delete static_cast<Attributes*>(node); });
  const Status status = new_status();
  TF_KernelBuilder_TypeConstraint(builder, "T", type, status.get());
  TF_RegisterKernelBuilder(name, builder, status.get());
}

template <void (*kFloat32)(OpCall&), void (*kBfloat16)(OpCall&)>
void register_op(const char* name, Specs inputs, Specs outputs, Specs attributes) {
  TF_OpDefinitionBuilder* builder = TF_NewOpDefinitionBuilder(name);
  for (const char* spec : inputs) TF_OpDefinitionBuilderAddInput(builder, spec);
  for (const char* spec : outputs) TF_OpDefinitionBuilderAddOutput(builder, spec);
  for (const char* spec : attributes) TF_OpDefinitionBuilderAddAttr(builder, spec);
  TF_OpDefinitionBuilderAddAttr(builder, "T: {float, bfloat16}");
  TF_OpDefinitionBuilderAddAttr(builder, "threads: int >= 1");
  TF_OpDefinitionBuilderSetShapeInferenceFunction(builder, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(builder, new_status().get());
  register_kernel<kFloat32>(name, TF_FLOAT);
  register_kernel<kBfloat16>(name, TF_BFLOAT16);
}

[[maybe_unused]] const bool registered = [] {
  register_op<convolve<float>, convolve<Bfloat16>>(
      "NativeConvolve", {"x: T", "filter: float"}, {"y: T"},
      {"stride: int >= 1", "same_padding: bool"});
  register_op<convolve_backward<float>, convolve_backward<Bfloat16>>(
      "NativeConvolveBackward", {"x: T", "filter: float", "dy: T"}, {"dx: T", "dfilter: float"},
      {"stride: int >= 1", "same_padding: bool", "input_gradient: bool"});
  register_op<moments<float>, moments<Bfloat16>>(
      "NativeMoments", {"x: T"}, {"mean: float", "variance: float"}, {});
  register_op<normalize<float>, normalize<Bfloat16>>(
      "NativeNormalize",
      {"x: T", "mean: float", "variance: float", "gamma: float", "beta: float", "shortcuts: N * T"},
      {"y: T"}, {"epsilon: float", "relu: bool", "N: int >= 0"});
  register_op<normalize_backward<float>, normalize_backward<Bfloat16>>(
      "NativeNormalizeBackward",
      {"x: T", "mean: float", "variance: float", "gamma: float", "y: T", "dy: T"},
      {"dx: T", "dgamma: float", "dbeta: float", "dshortcuts: N * T"},
      {"epsilon: float", "relu: bool", "N: int >= 0"});
  return true;
}();

}  // namespace
