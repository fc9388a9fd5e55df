// One call of an op, through TensorFlow's C API, which is stable and quick to compile.
#pragma once

#include <exception>
#include <memory>
#include <stdexcept>
#include <vector>

#include "resources.h"
#include "tensorflow/c/kernels.h"

using Dimensions = std::vector<std::int64_t>;
using Status = std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)>;

inline Status new_status() { return {TF_NewStatus(), TF_DeleteStatus}; }

// Each op has some of these.
struct Attributes {
  std::int64_t threads = 1, activation = 0, groups = 1;
  // Down and across; and top, bottom, left and right.
  std::int64_t size[2] = {}, extent[2] = {}, strides[2] = {1, 1}, paddings[4] = {};
  float epsilon = 0, scale = 1;
  TF_Bool backward = false, input_gradient = false, filter_gradient = false;
  TF_Bool pads_with_zeros = false, frozen = false;

  explicit Attributes(TF_OpKernelConstruction* node) {
    const Status status = new_status();
    TF_Status* const absent = status.get();
    TF_OpKernelConstruction_GetAttrInt64(node, "threads", &threads, absent);
    TF_OpKernelConstruction_GetAttrInt64(node, "activation", &activation, absent);
    TF_OpKernelConstruction_GetAttrInt64(node, "groups", &groups, absent);
    TF_OpKernelConstruction_GetAttrInt64List(node, "size", size, 2, absent);
    TF_OpKernelConstruction_GetAttrInt64List(node, "extent", extent, 2, absent);
    TF_OpKernelConstruction_GetAttrInt64List(node, "strides", strides, 2, absent);
    TF_OpKernelConstruction_GetAttrInt64List(node, "paddings", paddings, 4, absent);
    TF_OpKernelConstruction_GetAttrFloat(node, "epsilon", &epsilon, absent);
    TF_OpKernelConstruction_GetAttrFloat(node, "scale", &scale, absent);
    TF_OpKernelConstruction_GetAttrBool(node, "backward", &backward, absent);
    TF_OpKernelConstruction_GetAttrBool(node, "input_gradient", &input_gradient, absent);
    TF_OpKernelConstruction_GetAttrBool(node, "filter_gradient", &filter_gradient, absent);
    TF_OpKernelConstruction_GetAttrBool(node, "pads_with_zeros", &pads_with_zeros, absent);
    TF_OpKernelConstruction_GetAttrBool(node, "frozen", &frozen, absent);
  }
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

class OpCall {
 public:
  const Attributes& attributes;
  const Resources resources;

  OpCall(TF_OpKernelContext* context, const Attributes& node)
      : attributes(node),
        resources{node.threads, [this](Index floats) { return scratch(floats); }},
        context_(context) {}

  ~OpCall() {
    for (TF_Tensor* tensor : held_) TF_DeleteTensor(tensor);
  }

  // Reports a failure to TensorFlow, which exceptions must not reach.
  void run(void (*kernel)(OpCall&)) {
    try {
      return kernel(*this);
    } catch (const std::invalid_argument& error) {
      TF_SetStatus(status_.get(), TF_INVALID_ARGUMENT, error.what());
    } catch (const std::exception& error) {
      TF_SetStatus(status_.get(), TF_RESOURCE_EXHAUSTED, error.what());
    }
    TF_OpKernelContext_Failure(context_, status_.get());
  }

  int input_count() const { return TF_NumInputs(context_); }
  int output_count() const { return TF_NumOutputs(context_); }

  // Holds no reference, which would keep `output_over` from reusing the input.
  Dimensions dimensions(int index) {
    const TF_Tensor* tensor = input_tensor(index);
    Dimensions result(TF_NumDims(tensor));
    for (std::size_t axis = 0; axis < result.size(); ++axis) result[axis] = TF_Dim(tensor, axis);
    TF_DeleteTensor(held_.back());
    held_.pop_back();
    return result;
  }

  template <class T>
  T* input(int index, const Dimensions& expected) {
    require(dimensions(index) == expected, "The shapes of the inputs do not agree.");
    return static_cast<T*>(TF_TensorData(input_tensor(index)));
  }

  // The last input, if the op has that many.
  template <class T>
  T* optional_input(int index, const Dimensions& expected) {
    require(input_count() <= index + 1, "There are too many inputs.");
    return input_count() > index ? input<T>(index, expected) : nullptr;
  }

  template <class T>
  T* output(int index, Dimensions shape) {
    std::size_t bytes = sizeof(T);
    for (const std::int64_t length : shape) bytes *= length;
    const TF_DataType type = TF_ExpectedOutputDataType(context_, index);
    TF_Tensor* tensor =
        TF_AllocateOutput(context_, index, type, shape.data(), shape.size(), bytes, status_.get());
    return static_cast<T*>(TF_TensorData(hold(tensor)));
  }

  // Null, and an empty output, unless it is wanted.
  template <class T>
  T* output_if(bool wanted, int index, Dimensions shape) {
    T* data = output<T>(index, wanted ? shape : Dimensions{0});
    return wanted ? data : nullptr;
  }

  // An output, in the array of any of these inputs that nothing else needs. Read them afterwards.
  template <class T>
  T* output_over_any(std::vector<int> sources, int index, Dimensions shape) {
    int reused = -1;
    TF_Tensor* tensor =
        TF_ForwardInputOrAllocateOutput(context_, sources.data(), sources.size(), index,
                                        shape.data(), shape.size(), &reused, status_.get());
    return static_cast<T*>(TF_TensorData(hold(tensor)));
  }

  // An input and an output of one shape, which are one array if nothing else needs the input.
  template <class T = Element>
  std::pair<const T*, T*> output_over(int source, int index, Dimensions shape) {
    T* const data = output_over_any<T>({source}, index, shape);
    return {input<T>(source, shape), data};
  }

  // Makes an input an output, with no copy.
  void pass_on(int source, int index) {
    TF_SetOutput(context_, index, input_tensor(source), status_.get());
    check_status();
  }

 private:
  TF_Tensor* input_tensor(int index) {
    TF_Tensor* tensor = nullptr;
    TF_GetInput(context_, index, &tensor, status_.get());
    return hold(tensor);
  }

  float* scratch(Index floats) {
    if (!floats) return nullptr;
    TF_AllocatorAttributes on_host{TF_ALLOCATOR_ATTRIBUTES_STRUCT_SIZE, 1};
    return static_cast<float*>(TF_TensorData(
        hold(TF_AllocateTemp(context_, TF_FLOAT, &floats, 1, &on_host, status_.get()))));
  }

  TF_Tensor* hold(TF_Tensor* tensor) {
    if (tensor) held_.push_back(tensor);
    check_status();
    return tensor;
  }

  void check_status() const {
    if (TF_GetCode(status_.get()) != TF_OK) throw std::runtime_error(TF_Message(status_.get()));
  }

  TF_OpKernelContext* context_;
  Status status_ = new_status();
  std::vector<TF_Tensor*> held_;
};
