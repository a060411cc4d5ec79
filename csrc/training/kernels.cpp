// Built like ../kernels.cpp, but apart from it, since these kernels need no form.
#include "sampled_loss.h"
#include "updates.h"

namespace kge::KGE_TARGET {

extern const TrainingKernels kTrainingKernels;
constexpr TrainingKernels kTrainingKernels = {sampled_loss, update_rows, constrain_rows};

}  // namespace kge::KGE_TARGET
