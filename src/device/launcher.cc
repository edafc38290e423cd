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

thread_local std::optional<const Launcher*> kernel_choice;
std::atomic<std::int64_t> launches_so_far = 0;

// Null if the device is of a kind that has none.
Launcher load_kernels(c10::Device device) {
  if (device.is_cuda() && !at::detail::getCUDAHooks().hasROCM()) return load_on_cuda(device.index());
  if (!device.is_privateuseone()) return nullptr;
  // A device that is no GPU can still run the kernels' text, as the tests' simulator does. It exports this function.
  return reinterpret_cast<LaunchKernel*>(dlsym(RTLD_DEFAULT, "isoshard_launch_on_private_device"));
}

void check_against_aten(const Launcher& launcher, c10::Device device) {
  // More than one block of every kernel, with a ragged end.
  constexpr std::int64_t kElements = 40003;
  const at::NoGradGuard no_grad;
  const auto results_with = [](const Launcher* chosen, const KernelTrial& trial) {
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
  Launcher launcher;
  std::string why_none;
};

LoadedKernels load_and_check(c10::Device device) {
  std::string reason;
  try {
    const c10::DeviceGuard guard(device);
    Launcher launcher = load_kernels(device);
    if (!launcher) return {nullptr, "they are written for NVIDIA's GPUs"};
    check_against_aten(launcher, device);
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

KernelChoice::KernelChoice(const Launcher* launcher) : outer_(std::exchange(kernel_choice, launcher)) {}
KernelChoice::~KernelChoice() { kernel_choice = outer_; }

const Launcher* kernels_on(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return nullptr;
  if (kernel_choice) return *kernel_choice;
  if (is_aten_asked_for()) return nullptr;
  const Launcher& launcher = loaded_on(with_index(device)).launcher;
  return launcher ? &launcher : nullptr;
}

std::string why_no_kernels(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return "it is no accelerator";
  return is_aten_asked_for() ? "ISOSHARD_KERNELS is aten" : loaded_on(with_index(device)).why_none;
}

void count_launch() {
  if (!kernel_choice) ++launches_so_far;
}

std::int64_t count_launches() { return launches_so_far; }

}  // namespace isoshard
