// Which build of the kernels runs: the best that the processor has, unless KGE_KERNELS_ISA names another.
#pragma once

#include <atomic>
#include <cstdlib>
#include <stdexcept>

#include "../training/kernels.h"

namespace kge {

#define KGE_DECLARE_FOR(target)                  \
  namespace target {                             \
  extern const Kernels kKernels;                 \
  extern const TrainingKernels kTrainingKernels; \
  }
#define KGE_DECLARE(name) KGE_DECLARE_FOR(name##_float) KGE_DECLARE_FOR(name##_double)
KGE_DECLARE(baseline)
KGE_DECLARE(avx2)
KGE_DECLARE(avx512)

struct InstructionSet {
  std::string name;
  const Kernels *for_float, *for_double;
  const TrainingKernels *training_float, *training_double;
};
#define KGE_SET(name)                                                                         \
  {#name, &name##_float::kKernels, &name##_double::kKernels, &name##_float::kTrainingKernels, \
   &name##_double::kTrainingKernels}

// Best first.
inline const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef __x86_64__
    // Every processor with AVX2 and FMA also has F16C.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(KGE_SET(avx512));
    }
    if (avx2) found.push_back(KGE_SET(avx2));
#endif
    found.push_back(KGE_SET(baseline));
    return found;
  }();
  return sets;
}

inline std::string instruction_set_names() {
  std::string names;
  for (const InstructionSet& set : instruction_sets()) names += (names.empty() ? "" : " ") + set.name;
  return names;
}

inline const InstructionSet* find_instruction_set(const std::string& name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (set.name == name) return &set;
  }
  throw std::invalid_argument("the instruction set (KGE_KERNELS_ISA) must be one that this processor runs (" +
                              instruction_set_names() + "), got '" + name + "'");
}

inline std::atomic<const InstructionSet*>& chosen_instruction_set() {
  static std::atomic<const InstructionSet*> chosen = [] {
    const char* name = std::getenv("KGE_KERNELS_ISA");
    return name && *name ? find_instruction_set(name) : &instruction_sets().front();
  }();
  return chosen;
}

}  // namespace kge
