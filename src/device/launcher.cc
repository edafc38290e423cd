#include "device/launcher.h"

#include <ATen/core/grad_mode.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "device/bytes.h"
#include "device/cuda/loader.h"
#include "isoshard/device_kernels.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

thread_local const KernelChoice* kernel_choice = nullptr;
std::atomic<std::int64_t> launches_so_far = 0;

// A device that is no GPU can still run the kernels' text, as the tests' simulator does. It exports this function.
class ExportedLauncher final : public Launcher {
 public:
  using Launch = void(const char* kernel, unsigned blocks, const void* table);
  static Launch* find() { return reinterpret_cast<Launch*>(dlsym(RTLD_DEFAULT, "isoshard_launch_on_private_device")); }

  void launch(const char* kernel, unsigned blocks, const void* table) override { launch_(kernel, blocks, table); }

 private:
  Launch* launch_ = find();
};

// Null if the device is of a kind that has none.
std::unique_ptr<Launcher> load_kernels(c10::Device device) {
  if (device.is_cuda() && !at::detail::getCUDAHooks().hasROCM()) return load_on_cuda(device.index());
  if (device.is_privateuseone() && ExportedLauncher::find() != nullptr) return std::make_unique<ExportedLauncher>();
  return nullptr;
}

void check_against_aten(Launcher& launcher, c10::Device device) {
  // More than one block of every kernel, with a ragged end.
  constexpr std::int64_t kElements = 40003;
  const at::NoGradGuard no_grad;
  const auto results_with = [](Launcher* chosen, const KernelTrial& trial) {
    const KernelChoice choice(chosen);
    return trial.run();
  };
  const std::vector<KernelTrial> ours = kernel_trials(device, kElements);
  const std::vector<KernelTrial> theirs = kernel_trials(device, kElements);
  for (std::size_t index = 0; index < ours.size(); ++index) {
    const std::vector<at::Tensor> actual = results_with(&launcher, ours[index]);
    const std::vector<at::Tensor> expected = results_with(nullptr, theirs[index]);
    const auto is_same = [](const at::Tensor& a, const at::Tensor& b) { return bits_of(a).equal(bits_of(b)); };
    if (!std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(), is_same)) {
      throw std::runtime_error("the kernel for '" + ours[index].name + "' gave other bits than ATen");
    }
  }
}

struct LoadedKernels {
  std::unique_ptr<Launcher> launcher;
  std::string why_none;
};

LoadedKernels load_and_check(c10::Device device) {
  std::string reason;
  try {
    const c10::DeviceGuard guard(device);
    std::unique_ptr<Launcher> launcher = load_kernels(device);
    if (!launcher) return {nullptr, "they are written for NVIDIA's GPUs"};
    check_against_aten(*launcher, device);
    return {std::move(launcher)};
  } catch (const c10::Error& error) {
    reason = error.what_without_backtrace();
  } catch (const std::exception& error) {
    reason = error.what();
  }
  TORCH_WARN("isoshard cannot use its own kernels on ", device, ": ", reason,
             ". It uses ATen's operators, which give the same bits more slowly.");
  return {nullptr, reason};
}

const LoadedKernels& loaded_on(c10::Device device) {
  // Never destroyed, since the driver may be gone by then.
  static auto* const loaded = new std::unordered_map<c10::Device, LoadedKernels>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (!loaded->contains(device)) loaded->emplace(device, load_and_check(device));
  return loaded->at(device);
}

bool is_aten_asked_for() {
  const char* const variable = std::getenv("ISOSHARD_KERNELS");
  const std::string_view value = variable == nullptr ? "" : variable;
  if (value.empty() || value == "auto" || value == "aten") return value == "aten";
  throw Error("ISOSHARD_KERNELS is '", value, "'. Use auto or aten.");
}

c10::Device with_index(c10::Device device) {
  return device.has_index() ? device : c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

}  // namespace

KernelChoice::KernelChoice(Launcher* launcher) : launcher_(launcher), outer_(std::exchange(kernel_choice, this)) {}
KernelChoice::~KernelChoice() { kernel_choice = outer_; }

Launcher* kernels_on(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return nullptr;
  if (kernel_choice != nullptr) return kernel_choice->launcher();
  return is_aten_asked_for() ? nullptr : loaded_on(with_index(device)).launcher.get();
}

std::string why_no_kernels(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return "it is no accelerator";
  return is_aten_asked_for() ? "ISOSHARD_KERNELS is aten" : loaded_on(with_index(device)).why_none;
}

void count_launch() {
  if (kernel_choice == nullptr) ++launches_so_far;
}

std::int64_t count_launches() { return launches_so_far; }

}  // namespace isoshard
