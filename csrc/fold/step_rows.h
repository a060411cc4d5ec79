// The arguments of a fold's step, for one row.
#pragma once

#include "../simd/lanes.h"

namespace kge::KGE_TARGET {

struct StepRows {
  const T* in[3];
  // The widths of the result and of the first argument.
  int64_t width, first_width;
  double scalars[2];
};

}  // namespace kge::KGE_TARGET
