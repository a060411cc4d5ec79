// All kernels, for the instruction set and compute type that setup.py names in KGE_TARGET and KGE_DOUBLE.
#include "common/peak.h"
#include "conve/conve.h"
#include "conve/gradients.h"
#include "matmul/core_gradients.h"
#include "matmul/spectrum.h"
#include "paired/paired.h"
#include "rgcn/propagate.h"
#include "screening/rank.h"
#include "screening/topk.h"
#include "sweep/losses.h"

namespace kge::KGE_TARGET {

// Constant-initialised: no code of this file may run before the processor is known to support it.
extern const Kernels kKernels;
constexpr Kernels kKernels = {
    fold,
    fold_backward,
    paired,
    paired_backward,
    relation_matmul,
    relation_outer,
    sweep,
    sweep_backward,
    sweep_rank,
    sweep_topk,
    sweep_loss,
    sweep_loss_backward,
    sweep_loss_gradients,
    fma_peak,
    conve::layers,
    conve::layers_backward,
    spectrum,
    core_gradients,
    propagate,
    propagate_backward,
};

}  // namespace kge::KGE_TARGET
