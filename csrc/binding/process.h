// What the kernels borrow from the process: torch's threads, Python's signals, and huge pages.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "python.h"

namespace kge {

// Two functions of LibTorch's stable C interface. Python passes their addresses, so the build needs no torch.
inline int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
inline int32_t (*torch_get_num_threads)(uint32_t*);

// One call from Python. Other Python threads run meanwhile, and the calling thread looks for signals.
class Running {
 public:
  using Clock = std::chrono::steady_clock;
  // Each look may wait 5 ms for the interpreter's lock.
  static constexpr std::chrono::milliseconds kPeriod{100};

  Running() : outer_(std::exchange(current, this)), was_caller_(std::exchange(is_caller, true)) {}
  ~Running() noexcept(false) {
    current = outer_, is_caller = was_caller_;
    PyEval_RestoreThread(python_);
    // The handler's error must be raised even if the work ended first.
    if (interrupted && !std::uncaught_exceptions()) throw Interrupted{};
  }

  void look_for_signals() {
    const Clock::time_point now = Clock::now();
    if (due_ == Clock::time_point{}) due_ = now + kPeriod;
    if (now < due_ || interrupted) return;
    PyEval_RestoreThread(python_);
    interrupted = PyErr_CheckSignals() != 0;
    python_ = PyEval_SaveThread();
    due_ = Clock::now() + kPeriod;
  }

  std::atomic<bool> interrupted = false;
  static inline thread_local Running* current = nullptr;
  static inline thread_local bool is_caller = false;

 private:
  Running* const outer_;
  const bool was_caller_;
  PyThreadState* python_ = PyEval_SaveThread();
  Clock::time_point due_;
};

void check_interrupt() {
  if (Running::is_caller) Running::current->look_for_signals();
  if (Running::current->interrupted) throw Interrupted{};
}

int thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return static_cast<int>(count);
}

void run_workers(int workers, void (*work)(int, const void*), const void* context) {
  Running* const running = Running::current;
  const Running::Clock::time_point start = Running::Clock::now();
  std::mutex mutex;
  std::condition_variable finished;
  int64_t left = workers;
  auto run = [&](int64_t begin, int64_t end) {
    Running* const outer = std::exchange(Running::current, running);
    for (int64_t worker = begin; worker < end; ++worker) work(static_cast<int>(worker), context);
    Running::current = outer;
    std::unique_lock lock(mutex);
    if (!(left -= end - begin)) finished.notify_all();
    // Only the caller sees signals, so in a long region it keeps looking while the others finish.
    if (!Running::is_caller || Running::Clock::now() - start < Running::kPeriod / 10) return;
    while (!finished.wait_for(lock, Running::kPeriod, [&] { return !left; })) running->look_for_signals();
  };
  const auto enter = [](int64_t begin, int64_t end, void* f) {
    (*static_cast<decltype(run)*>(f))(begin, end);
  };
  if (torch_parallel_for(0, workers, 1, enter, &run)) throw std::runtime_error("torch's thread pool failed");
}

// Only for large arrays, as NumPy does.
void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  if (bytes >= 2 * kHugePage) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace kge
