// A libcuda.so.1 that runs nothing. stub_driver.py adds the functions that only have to succeed.
#include <stdint.h>

// A kernel's "binary" is its number, then the positions of its parameters that point to a flag, then -1.
typedef const int32_t* Kernel;
typedef void (*Logger)(int number, unsigned programs, unsigned threads, uint64_t stream, void** parameters);

// The start of CUlaunchConfig.
struct Configuration {
  unsigned grid[3], block[3], shared_bytes;
  uint64_t stream;
};

static Logger logger;

void set_logger(Logger function) { logger = function; }

int cuLaunchKernelEx(const struct Configuration* launch, Kernel kernel, void** parameters, void** extra) {
  // The host reads the flag for NaN scores, which a real kernel would have written.
  for (Kernel flag = kernel + 1; *flag >= 0; ++flag) **(char**)parameters[*flag] = 0;
  if (logger) logger(kernel[0], launch->grid[0], launch->block[0], launch->stream, parameters);
  return 0;
}

int cuModuleLoadData(Kernel* module, Kernel image) {
  *module = image;
  return 0;
}

int cuModuleGetFunction(Kernel* function, Kernel module, const char* name) {
  *function = module;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = &logger;
  return 0;
}

int cuPointerGetAttribute(uint64_t* value, int attribute, uint64_t pointer) {
  *value = pointer;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  enum { kMostSharedBytes = 97 };
  *value = attribute == kMostSharedBytes ? 227 * 1024 : 1;
  return 0;
}

int cuFuncGetAttribute(int* value, int attribute, Kernel function) {
  enum { kMostThreads = 0 };
  *value = attribute == kMostThreads ? 1024 : 0;
  return 0;
}
