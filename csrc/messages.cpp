// The message-passing kernels. Like kernels.cpp, this is compiled for each instruction set and compute type.
#include "propagate.h"

namespace kge::KGE_TARGET {

extern const MessageKernels kMessageKernels;
constexpr MessageKernels kMessageKernels = {propagate, propagate_backward};

}  // namespace kge::KGE_TARGET
