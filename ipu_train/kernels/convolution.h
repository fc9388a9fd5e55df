// Convolutions by whichever method is faster. `direct.h` gives the shapes.
#pragma once

#include "winograd.h"

namespace convolution {

inline void forward(const Convolution& conv, const Element* x, const Filter& filter,
                    const float* bias, Element* y, const Resources& resources) {
  const auto method = winograd::is_faster(conv) ? winograd::forward : direct::forward;
  method(conv, x, filter, bias, y, resources);
}

inline void backward(const Convolution& conv, const Element* x, const Filter& filter,
                     const Element* dy, Element* dx, float* dfilter, const Resources& resources) {
  const auto method = winograd::is_faster(conv) ? winograd::backward : direct::backward;
  method(conv, x, filter, dy, dx, dfilter, resources);
}

}  // namespace convolution
