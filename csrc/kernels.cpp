// All kernels, for the instruction set and compute type that setup.py names in KGE_TARGET and KGE_DOUBLE.
#include "conve.h"
#include "conve_gradients.h"
#include "losses.h"
#include "paired.h"
#include "peak.h"
#include "propagate.h"
#include "rank.h"
#include "relation_matmul.h"
#include "spectrum.h"
#include "topk.h"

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
    propagate,
    propagate_backward,
};

}  // namespace kge::KGE_TARGET
