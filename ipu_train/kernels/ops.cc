// The kernels as TensorFlow ops. The files `*_ops.py` give them their gradients.
#include <initializer_list>
#include <numeric>
#include <string>

#include "attention.h"
#include "batch_norm.h"
#include "dense.h"
#include "elementwise.h"
#include "grouped.h"
#include "layer_norm.h"
#include "op_call.h"
#include "pooling.h"
#include "tensorflow/c/ops.h"

namespace {

Dimensions images_at(OpCall& call, int index) {
  const Dimensions x = call.dimensions(index);
  require(x.size() == 4, "The images need four axes.");
  require(*std::min_element(x.begin(), x.end()) > 0, "The batch is empty.");
  return x;
}

Dimensions filter_at(OpCall& call, int index) {
  const Dimensions filter = call.dimensions(index);
  require(filter.size() == 4, "The filter needs four axes.");
  require(*std::min_element(filter.begin(), filter.end()) > 0, "The filter is empty.");
  return filter;
}

Window window_of(const Dimensions& x, const Index* size, const Attributes& node) {
  const auto axis = [&](int i) {
    const Index before = node.paddings[2 * i], after = node.paddings[2 * i + 1];
    const Index room = before + x[1 + i] + after - size[i], stride = node.strides[i];
    require(std::min(before, after) >= 0 && std::min(stride, size[i]) > 0,
            "The window's size, strides or paddings are out of range.");
    require(room >= 0, "The output is empty.");
    return Axis{x[1 + i], room / stride + 1, size[i], stride, before};
  };
  return {x[0], x[3], axis(0), axis(1)};
}

Dimensions result_of(const Window& window, Index channels) {
  return {window.images, window.down.outputs, window.across.outputs, channels};
}

// A sum starts as the scalar 0, since zeros of its shape would cost two more passes over them.
bool is_zero(OpCall& call, int index) { return call.dimensions(index).empty(); }

// Convolutions.

Convolution convolution_of(const Dimensions& x, const Dimensions& filter, const Attributes& node) {
  require(filter[2] == x[3], "The filter does not fit the images.");
  return {window_of(x, filter.data(), node), filter[3]};
}

Filter prepared_at(OpCall& call, int index, Filter::Shape shape, Filter::Direction direction) {
  const Index floats = Filter(shape, direction, nullptr).floats();
  return {shape, direction, call.input<float>(index, {floats})};
}

void prepare_filter(OpCall& call) {
  const Attributes& node = call.attributes;
  const Dimensions f = filter_at(call, 0);
  const Filter::Shape shape{f[0], f[1], f[2], f[3], node.strides[0] * node.strides[1] > 1};
  const auto direction = node.backward ? Filter::kBackward : Filter::kForward;
  float* data = call.output<float>(0, {Filter(shape, direction, nullptr).floats()});
  Filter(shape, direction, data).fill(call.input<float>(0, f));
}

void convolve(OpCall& call) {
  const Dimensions images = images_at(call, 0);
  const Convolution conv = convolution_of(images, filter_at(call, 1), call.attributes);
  convolution::forward(conv, call.input<Element>(0, images),
                       prepared_at(call, 2, conv.filter_shape(), Filter::kForward),
                       call.optional_input<float>(3, {conv.outputs}),
                       call.output<Element>(0, result_of(conv, conv.outputs)), call.resources);
}

void convolve_backward(OpCall& call) {
  const Attributes& node = call.attributes;
  const Dimensions images = images_at(call, 0), weights = filter_at(call, 1);
  const Convolution conv = convolution_of(images, weights, node);
  convolution::backward(conv, call.input<Element>(0, images),
                        prepared_at(call, 2, conv.filter_shape(), Filter::kBackward),
                        call.input<Element>(3, result_of(conv, conv.outputs)),
                        call.output_if<Element>(node.input_gradient, 0, images),
                        call.output_if<float>(node.filter_gradient, 1, weights), call.resources);
}

// The filter's last two axes count as one, so it may be a depthwise layer's.
Convolution grouped_of(const Dimensions& x, const Dimensions& filter, const Attributes& node) {
  const Index all = filter[2] * filter[3];
  require(x[3] % node.groups == 0 && all % x[3] == 0, "The filter does not fit the images.");
  return {window_of(x, filter.data(), node), all / x[3] * node.groups};
}

void convolve_groups(OpCall& call) {
  const Dimensions images = images_at(call, 0), weights = filter_at(call, 1);
  const Convolution conv = grouped_of(images, weights, call.attributes);
  grouped::forward(conv, call.attributes.groups, call.input<Element>(0, images),
                   call.input<float>(1, weights), call.optional_input<float>(2, {conv.outputs}),
                   call.output<Element>(0, result_of(conv, conv.outputs)), call.resources);
}

void convolve_groups_backward(OpCall& call) {
  const Dimensions images = images_at(call, 0), weights = filter_at(call, 1);
  const Convolution conv = grouped_of(images, weights, call.attributes);
  const auto [x, dx] = call.output_over(0, 0, images);
  grouped::backward(conv, call.attributes.groups, x, call.input<float>(1, weights),
                    call.input<Element>(2, result_of(conv, conv.outputs)), dx,
                    call.output<float>(1, weights), call.resources);
}

// Pooling.

// A backward pass needs only the images' shape, which the attribute `extent` completes.
Window pooled_window(OpCall& call, Dimensions& images) {
  const Attributes& node = call.attributes;
  const Dimensions dy = images_at(call, 0);
  require(std::min(node.extent[0], node.extent[1]) > 0, "The images are empty.");
  images = {dy[0], node.extent[0], node.extent[1], dy[3]};
  return window_of(images, node.size, node);
}

void max_pool(OpCall& call) {
  const Dimensions images = images_at(call, 0);
  const Window window = window_of(images, call.attributes.size, call.attributes);
  require(window.taps() <= pooling::kPadding, "The window is too large.");
  const Dimensions winners = result_of(window, pooling::winners_per_pixel(window));
  pooling::maximum(window, call.attributes.pads_with_zeros, call.input<Element>(0, images),
                   call.output<Element>(0, result_of(window, window.channels)),
                   call.output<pooling::Winner>(1, winners), call.resources);
}

void max_pool_backward(OpCall& call) {
  Dimensions images;
  const Window window = pooled_window(call, images);
  const Dimensions winners = result_of(window, pooling::winners_per_pixel(window));
  pooling::maximum_backward(window, call.input<pooling::Winner>(1, winners),
                            call.input<Element>(0, result_of(window, window.channels)),
                            call.output<Element>(0, images), call.resources);
}

void average_pool(OpCall& call) {
  const Dimensions images = images_at(call, 0);
  const Window window = window_of(images, call.attributes.size, call.attributes);
  const Index* paddings = call.attributes.paddings;
  require(std::max(paddings[0], paddings[1]) < window.down.size &&
              std::max(paddings[2], paddings[3]) < window.across.size,
          "A window would hold nothing but padding.");
  pooling::average(window, call.input<Element>(0, images),
                   call.output<Element>(0, result_of(window, window.channels)), call.resources);
}

void average_pool_backward(OpCall& call) {
  Dimensions images;
  const Window window = pooled_window(call, images);
  pooling::average_backward(window, call.input<Element>(0, result_of(window, window.channels)),
                            call.output<Element>(0, images), call.resources);
}

// Batch norm.

batch_norm::Shape matrix_of(const Dimensions& x) { return {x[0] * x[1] * x[2], x[3]}; }

batch_norm::Norm norm_of(OpCall& call, Index channels) {
  const auto vector = [&](int index) { return call.input<float>(index, {channels}); };
  const Attributes& node = call.attributes;
  return {vector(1), vector(2), vector(3), vector(4), node.epsilon, node.activation};
}

void sum_pixels(OpCall& call) {
  const Dimensions images = images_at(call, 0);
  batch_norm::sum_rows(matrix_of(images), call.input<Element>(0, images),
                       call.output<float>(0, {images[3]}), call.resources);
}

void moments(OpCall& call) {
  const Dimensions images = images_at(call, 0);
  batch_norm::moments(matrix_of(images), call.input<Element>(0, images),
                      call.output<float>(0, {images[3]}), call.output<float>(1, {images[3]}),
                      call.resources);
}

void normalize(OpCall& call) {
  const Dimensions images = images_at(call, 0);
  const auto [x, y] = call.output_over(0, 0, images);
  batch_norm::forward(matrix_of(images), x, norm_of(call, images[3]),
                      call.optional_input<Element>(5, images), y, call.resources);
}

void normalize_backward(OpCall& call) {
  const Dimensions images = images_at(call, 0);
  const bool frozen = call.attributes.frozen;
  const batch_norm::Norm norm = norm_of(call, images[3]);
  const Element* kept = call.optional_input<Element>(6, images);
  const auto [dy, reused] = call.output_over(5, kept ? 3 : 0, images);
  const batch_norm::Gradients arrays{call.input<Element>(0, images), kept, dy,
                                     kept ? call.output<Element>(0, images) : reused,
                                     kept ? reused : nullptr};
  float* dgamma = call.output_if<float>(!frozen, 1, {images[3]});
  float* dbeta = call.output_if<float>(!frozen, 2, {images[3]});
  if (frozen) batch_norm::frozen_backward(matrix_of(images), norm, arrays, call.resources);
  else batch_norm::backward(matrix_of(images), norm, arrays, dgamma, dbeta, call.resources);
}

// Dense layers, layer norm and attention.

// The rows and the columns of a tensor whose last axis has the channels.
std::pair<Index, Index> rows_of(const Dimensions& x) {
  require(!x.empty() && *std::min_element(x.begin(), x.end()) > 0, "The batch is empty.");
  return {std::accumulate(x.begin(), x.end() - 1, Index{1}, std::multiplies<>()), x.back()};
}

struct DenseCall {
  Dimensions x, filter, y;
  dense::Shape shape;

  explicit DenseCall(OpCall& call) : x(call.dimensions(0)), filter(call.dimensions(1)), y(x) {
    const auto [rows, inputs] = rows_of(x);
    require(filter.size() == 2 && filter[0] == inputs && filter[1], "The kernel does not fit.");
    shape = {rows, inputs, y.back() = filter[1]};
  }
};

// The number of a prepared kernel's axes tells its layout, so that one graph can run with any.
enum Layout { kPlain = 1, kQuantized, kPaired };

template <class Kernel>
Dimensions prepared_shape(Index inputs, Index outputs) {
  Dimensions shape(std::is_same_v<Kernel, paired::Kernel> ? kPaired : kQuantized, 1);
  shape.back() = Kernel(inputs, outputs, nullptr).floats();
  return shape;
}

template <class Kernel>
void scale_kernel(OpCall& call) {
  const Dimensions kernel = call.dimensions(0);
  require(kernel.size() == 2 && kernel[0] && kernel[1], "The kernel needs two axes.");
  require(kernel[0] <= quantized::kDeepest, "The kernel has too many rows.");
  float* data = call.output<float>(0, prepared_shape<Kernel>(kernel[0], kernel[1]));
  Kernel(kernel[0], kernel[1], data).fill(call.input<float>(0, kernel));
}

template <class Kernel>
Kernel scaled_at(OpCall& call, int index, dense::Shape shape) {
  const Dimensions expected = prepared_shape<Kernel>(shape.inputs, shape.outputs);
  return {shape.inputs, shape.outputs, call.input<float>(index, expected)};
}

void project(OpCall& call) {
  const Attributes& node = call.attributes;
  const DenseCall d(call);
  const auto [rows, inputs, outputs] = d.shape;
  const Element* x = call.input<Element>(0, d.x);
  const dense::Output out(call.output<Element>(0, d.y), outputs,
                          call.optional_input<float>(3, {outputs}), node.activation,
                          call.output_if<Element>(node.backward && node.activation, 1, d.y));
  const auto by = [&](auto kernel) { dense::multiply(x, d.shape, kernel, out, call.resources); };
  const std::size_t layout = call.dimensions(2).size();
  if (layout == kQuantized) return by(scaled_at<quantized::Kernel>(call, 2, d.shape));
  if constexpr (kIsFloat)
    if (layout == kPaired) return by(scaled_at<paired::Kernel>(call, 2, d.shape));
  const Filter filter = prepared_at(call, 2, d.shape.filter_shape(), Filter::kForward);
  dense::multiply(x, rows, filter, out, call.resources);
}

void project_backward(OpCall& call) {
  const Attributes& node = call.attributes;
  const DenseCall d(call);
  dense::Gradients arrays{};
  if (call.input_count() > 5) std::tie(arrays.slopes, arrays.dz) = call.output_over(5, 3, d.y);
  arrays.dy = call.input<Element>(3, d.y);
  arrays.dx = call.output_if<Element>(node.input_gradient, 0, d.x);
  if (is_zero(call, 4)) arrays.dkernel = call.output_if<float>(node.filter_gradient, 1, d.filter);
  else std::tie(arrays.earlier, arrays.dkernel) = call.output_over<float>(4, 1, d.filter);
  arrays.dbias = call.output<float>(2, {d.shape.outputs});
  dense::backward(d.shape, call.input<Element>(0, d.x),
                  prepared_at(call, 2, d.shape.filter_shape(), Filter::kBackward), arrays,
                  call.resources);
}

layer_norm::Norm layer_norm_of(OpCall& call, const Dimensions& x) {
  const auto [rows, channels] = rows_of(x);
  return {rows, channels, call.input<float>(1, {channels}), call.attributes.epsilon};
}

void normalize_rows(OpCall& call) {
  const Dimensions x = call.dimensions(0);
  const layer_norm::Norm norm = layer_norm_of(call, x);
  layer_norm::forward(norm, call.input<Element>(0, x), call.input<float>(2, {norm.channels}),
                      call.output<Element>(0, x), call.resources);
}

void normalize_rows_backward(OpCall& call) {
  const Dimensions x = call.dimensions(0);
  const layer_norm::Norm norm = layer_norm_of(call, x);
  const auto [dy, dx] = call.output_over(2, 0, x);
  layer_norm::backward(norm, call.input<Element>(0, x), dy, dx,
                       call.output<float>(1, {norm.channels}),
                       call.output<float>(2, {norm.channels}), call.resources);
}

struct AttentionCall {
  Dimensions query, key, value, y;
  attention::Shape shape;

  explicit AttentionCall(OpCall& call) : query(images_at(call, 0)), value(images_at(call, 2)) {
    require(call.attributes.scale > 0, "The scale must be positive.");
    require(query[0] == value[0] && query[2] == value[2], "The batches or heads do not agree.");
    key = {query[0], value[1], query[2], query[3]}, y = {query[0], query[1], query[2], value[3]};
    shape = {query[0], query[2], query[1], value[1], query[3], value[3], call.attributes.scale};
  }
};

void attend(OpCall& call) {
  const AttentionCall a(call);
  const auto input = [&](int index, Dimensions shape) { return call.input<Element>(index, shape); };
  attention::forward(a.shape, {input(0, a.query), input(1, a.key), input(2, a.value)},
                     call.output<Element>(0, a.y), call.resources);
}

void attend_backward(OpCall& call) {
  const AttentionCall a(call);
  const auto [query, dquery] = call.output_over(0, 0, a.query);
  const auto [key, dkey] = call.output_over(1, 1, a.key);
  const auto [value, dvalue] = call.output_over(2, 2, a.value);
  attention::backward(a.shape, {query, key, value}, call.input<Element>(3, a.y),
                      {dquery, dkey, dvalue}, call.resources);
}

// Elementwise arithmetic.

void add_terms(OpCall& call) {
  if (is_zero(call, 0)) return call.pass_on(1, 0);
  const Dimensions shape = call.dimensions(1);
  const auto [rows, columns] = rows_of(shape);
  Element* const sum = call.output_over_any<Element>({0, 1}, 0, shape);
  elementwise::sum(rows * columns, call.input<Element>(0, shape), call.input<Element>(1, shape),
                   sum, call.resources);
}

// The inputs are the steps, the values that are wanted, and the operands, of which the first is an
// array.
void run_elementwise(OpCall& call) {
  constexpr int kFirstOperand = 2;
  const Dimensions shape = call.dimensions(kFirstOperand), program = call.dimensions(0);
  const Index given = call.input_count() - kFirstOperand, outputs = call.output_count();
  require(program.size() == 2, "The steps need two axes.");
  const auto* first = call.input<elementwise::Step>(0, {program[0], 3});
  const std::vector<elementwise::Step> steps(first, first + program[0]);
  Index values = given;
  for (const auto [operation, left, right] : steps) {
    require(std::min({operation, left, right}) >= 0 && operation < elementwise::kCount &&
                std::max(left, right) < values++,
            "A step is not known, or reads a later one.");
  }
  const std::int32_t* wanted = call.input<std::int32_t>(1, {outputs});
  std::vector<int> sources(given);
  std::iota(sources.begin(), sources.end(), kFirstOperand);
  std::vector<elementwise::Result> results;
  for (int index = 0; index < outputs; ++index) {
    require(wanted[index] >= given && wanted[index] < values, "A result is not that of a step.");
    results.push_back({wanted[index], call.output_over_any<float>(sources, index, shape)});
  }
  std::vector<elementwise::Operand> operands;
  for (int index = kFirstOperand; index < call.input_count(); ++index) {
    const bool is_scalar = call.dimensions(index).empty();
    operands.push_back({call.input<float>(index, is_scalar ? Dimensions{} : shape), is_scalar});
  }
  const auto [rows, columns] = rows_of(shape);
  elementwise::run(rows * columns, operands, steps, results, call.resources);
}

// Registration.

using Specs = std::initializer_list<const char*>;

template <void (*kKernel)(OpCall&)>
void register_op(const char* stem, Specs inputs, Specs outputs, Specs attributes) {
  const std::string name = std::string(kIsFloat ? "Native" : "NativeBfloat16") + stem;
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(name.c_str());
  for (const char* spec : inputs) TF_OpDefinitionBuilderAddInput(op, spec);
  for (const char* spec : outputs) TF_OpDefinitionBuilderAddOutput(op, spec);
  for (const char* spec : attributes) TF_OpDefinitionBuilderAddAttr(op, spec);
  const char* type = kIsFloat ? "T: {float} = DT_FLOAT" : "T: {bfloat16} = DT_BFLOAT16";
  TF_OpDefinitionBuilderAddAttr(op, type);
  TF_OpDefinitionBuilderAddAttr(op, "threads: int >= 1 = 1");
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, new_status().get());
  TF_KernelBuilder* kernel = TF_NewKernelBuilder(
      name.c_str(), "CPU",
      [](TF_OpKernelConstruction* node) -> void* { return new Attributes(node); },
      [](void* node, TF_OpKernelContext* context) {
        OpCall(context, *static_cast<Attributes*>(node)).run(kKernel);
      },
      [](void* node) { delete static_cast<Attributes*>(node); });
  TF_RegisterKernelBuilder(name.c_str(), kernel, new_status().get());
}

[[maybe_unused]] const bool registered = [] {
  const char *strides = "strides: list(int)", *paddings = "paddings: list(int)";
  const char *size = "size: list(int)", *extent = "extent: list(int)", *count = "N: int >= 0";
  register_op<prepare_filter>("PrepareFilter", {"filter: float"}, {"prepared: float"},
                              {strides, "backward: bool"});
  register_op<convolve>("Convolve",
                        {"x: T", "filter: float", "prepared: float", "biases: N * float"},
                        {"y: T"}, {strides, paddings, count});
  register_op<convolve_backward>(
      "ConvolveBackward", {"x: T", "filter: float", "prepared: float", "dy: T"},
      {"dx: T", "dfilter: float"},
      {strides, paddings, "input_gradient: bool", "filter_gradient: bool"});
  register_op<convolve_groups>("Grouped", {"x: T", "filter: float", "biases: N * float"}, {"y: T"},
                               {strides, paddings, "groups: int >= 1", count});
  register_op<convolve_groups_backward>("GroupedBackward", {"x: T", "filter: float", "dy: T"},
                                        {"dx: T", "dfilter: float"},
                                        {strides, paddings, "groups: int >= 1"});
  register_op<max_pool>("MaxPool", {"x: T"}, {"y: T", "winners: uint8"},
                        {size, strides, paddings, "pads_with_zeros: bool"});
  register_op<max_pool_backward>("MaxPoolBackward", {"dy: T", "winners: uint8"}, {"dx: T"},
                                 {size, strides, paddings, extent});
  register_op<average_pool>("AveragePool", {"x: T"}, {"y: T"}, {size, strides, paddings});
  register_op<average_pool_backward>("AveragePoolBackward", {"dy: T"}, {"dx: T"},
                                     {size, strides, paddings, extent});
  register_op<sum_pixels>("SumPixels", {"x: T"}, {"total: float"}, {});
  register_op<moments>("Moments", {"x: T"}, {"mean: float", "variance: float"}, {});
  register_op<normalize>(
      "Normalize",
      {"x: T", "mean: float", "variance: float", "gamma: float", "beta: float", "shortcuts: N * T"},
      {"y: T"}, {"epsilon: float", "activation: int", count});
  register_op<normalize_backward>(
      "NormalizeBackward",
      {"x: T", "mean: float", "variance: float", "gamma: float", "beta: float", "dy: T",
       "kept: N * T"},
      {"dx: T", "dgamma: float", "dbeta: float", "dshortcuts: N * T"},
      {"epsilon: float", "activation: int", "frozen: bool", count});
  register_op<scale_kernel<quantized::Kernel>>("QuantizeKernel", {"filter: float"},
                                               {"prepared: float"}, {});
  if constexpr (kIsFloat)
    register_op<scale_kernel<paired::Kernel>>("PairKernel", {"filter: float"},
                                              {"prepared: float"}, {});
  register_op<project>("Dense", {"x: T", "filter: float", "prepared: float", "biases: N * float"},
                       {"y: T", "slopes: T"}, {"activation: int", "backward: bool", count});
  register_op<project_backward>(
      "DenseBackward",
      {"x: T", "filter: float", "prepared: float", "dy: T", "earlier: float", "slopes: N * T"},
      {"dx: T", "dfilter: float", "dbias: float", "dz: N * T"},
      {"input_gradient: bool", "filter_gradient: bool", count});
  register_op<normalize_rows>("LayerNorm", {"x: T", "gamma: float", "beta: float"}, {"y: T"},
                              {"epsilon: float"});
  register_op<normalize_rows_backward>("LayerNormBackward", {"x: T", "gamma: float", "dy: T"},
                                       {"dx: T", "dgamma: float", "dbeta: float"},
                                       {"epsilon: float"});
  register_op<attend>("Attend", {"query: T", "key: T", "value: T"}, {"y: T"}, {"scale: float"});
  register_op<attend_backward>("AttendBackward", {"query: T", "key: T", "value: T", "dy: T"},
                               {"dquery: T", "dkey: T", "dvalue: T"}, {"scale: float"});
  register_op<add_terms>("Add", {"x: T", "y: T"}, {"sum: T"}, {});
  if constexpr (kIsFloat)
    register_op<run_elementwise>("Elementwise",
                                 {"steps: int32", "wanted: int32", "operands: N * float"},
                                 {"results: M * float"}, {"N: int >= 1", "M: int >= 1"});
  return true;
}();

}  // namespace
