// The few calls of CUDA's driver that isoshard makes. It checks their order and arguments, and runs the host's build.
// Its one GPU has the architecture in STAND_IN_ARCHITECTURE, or sm_90.
#include <elf.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>
#include <string>
#include <string_view>

#include "host_kernels.h"

namespace {

constexpr int kInvalidValue = 1;
constexpr int kNotInitialised = 3;
constexpr int kInvalidDevice = 101;
constexpr int kInvalidImage = 200;
constexpr int kInvalidContext = 201;
constexpr int kNotFound = 500;

struct Driver {
  bool is_initialised = false;
  int contexts_pushed = 0;
  std::string image;
  std::set<std::string> functions;
  void* last_stream = nullptr;
} driver;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): they are CUDA's names.
extern "C" {

int cuInit(unsigned flags) {
  driver.is_initialised = true;
  return flags == 0 ? 0 : kInvalidValue;
}

int cuGetErrorString(int error, const char** text) {
  *text = error == kInvalidDevice ? "invalid device ordinal" : "a stand-in's error";
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return !driver.is_initialised ? kNotInitialised : ordinal == 0 ? 0 : kInvalidDevice;
}

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  const char* const chosen = std::getenv("STAND_IN_ARCHITECTURE");
  const int architecture = chosen == nullptr ? 90 : std::stoi(chosen);
  *value = attribute == 75 ? architecture / 10 : architecture % 10;
  return attribute == 75 || attribute == 76 ? 0 : kInvalidValue;
}

int cuDevicePrimaryCtxRetain(void** context, int /*device*/) {
  *context = &driver;
  return 0;
}

int cuCtxPushCurrent_v2(void* context) {
  ++driver.contexts_pushed;
  return context == &driver ? 0 : kInvalidContext;
}

int cuCtxPopCurrent_v2(void** context) {
  *context = &driver;
  return driver.contexts_pushed-- > 0 ? 0 : kInvalidContext;
}

int cuModuleLoadData(void** module, const void* image) {
  const auto& header = *static_cast<const Elf64_Ehdr*>(image);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_CUDA) return kInvalidImage;
  driver.image.assign(static_cast<const char*>(image), std::max(header.e_shoff, header.e_phoff));
  *module = &driver.image;
  return driver.contexts_pushed > 0 ? 0 : kInvalidContext;
}

int cuModuleGetFunction(const void** function, void* module, const char* name) {
  *function = driver.functions.insert(name).first->c_str();
  const std::string symbol = std::string(1, '\0') + name + '\0';
  return module == &driver.image && driver.image.find(symbol) != std::string::npos ? 0 : kNotFound;
}

int cuLaunchKernel(const void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments,
                   void** extra) {
  if (driver.contexts_pushed == 0) return kInvalidContext;
  const bool is_flat = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
  if (!is_flat || grid_x == 0 || block_x != 256 || shared_bytes != 0 || extra != nullptr) return kInvalidValue;
  driver.last_stream = stream;
  host_kernels::launch(static_cast<const char*>(function), grid_x, arguments[0], nullptr);
  return 0;
}

void* stand_in_last_stream() { return driver.last_stream; }
int stand_in_contexts_pushed() { return driver.contexts_pushed; }
}
// NOLINTEND(readability-identifier-naming)
