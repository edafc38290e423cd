#include <c10/util/ScopeExit.h>

#include <map>
#include <string_view>
#include <utility>

#include "device/cuda/loader.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

using CudaHandle = void*;

// Values of `CUdevice_attribute`.
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;

template <typename... Arguments>
class DriverCall {
 public:
  DriverCall(const Library& driver, const char* name)
      : name_(name),
        function_(driver.function<int(Arguments...)>(name)),
        describe_(driver.function<int(int, const char**)>("cuGetErrorString")) {}

  void operator()(Arguments... arguments) const {
    const int result = function_(arguments...);
    if (result == 0) return;
    const char* text = nullptr;
    describe_(result, &text);
    throw Error("CUDA's ", name_, " failed with error ", result, " (", text == nullptr ? "unknown" : text, ")");
  }

 private:
  const char* name_;
  int (*function_)(Arguments...);
  int (*describe_)(int, const char**);
};

class DriverLauncher {
 public:
  DriverLauncher(const Library& driver, int ordinal, std::function<void*()> current_stream)
      : current_stream_(std::move(current_stream)),
        push_(driver, "cuCtxPushCurrent_v2"),
        pop_(driver.function<int(CudaHandle*)>("cuCtxPopCurrent_v2")),
        launch_(driver, "cuLaunchKernel") {
    int device = 0;
    int major = 0;
    int minor = 0;
    DriverCall<unsigned>(driver, "cuInit")(0);
    DriverCall<int*, int>(driver, "cuDeviceGet")(&device, ordinal);
    const DriverCall<int*, int, int> read_attribute(driver, "cuDeviceGetAttribute");
    read_attribute(&major, kCapabilityMajor, device);
    read_attribute(&minor, kCapabilityMinor, device);
    // Machine code, since a driver that is older than NVRTC refuses its PTX.
    const int architecture = 10 * major + minor;
    const std::string cubin =
        cached_on_disk(describe_compilation(architecture), [&] { return compile_kernels(architecture).cubin; });

    DriverCall<CudaHandle*, int>(driver, "cuDevicePrimaryCtxRetain")(&context_, device);
    in_context([&] {
      CudaHandle module = nullptr;
      DriverCall<CudaHandle*, const void*>(driver, "cuModuleLoadData")(&module, cubin.data());
      const DriverCall<CudaHandle*, CudaHandle, const char*> find(driver, "cuModuleGetFunction");
#define ISOSHARD_BOTH_NAMES(Kernel) cuda::Names<cuda::Kernel>::kSmall, cuda::Names<cuda::Kernel>::kLarge,
      for (const char* name : {ISOSHARD_FOR_EACH_KERNEL(ISOSHARD_BOTH_NAMES)}) find(&functions_[name], module, name);
#undef ISOSHARD_BOTH_NAMES
    });
  }

  void operator()(const char* kernel, unsigned blocks, const void* table) const {
    void* argument = const_cast<void*>(table);
    CudaHandle stream = current_stream_();
    in_context(
        [&] { launch_(functions_.at(kernel), blocks, 1, 1, cuda::kThreads, 1, 1, 0, stream, &argument, nullptr); });
  }

 private:
  // The thread may have another device's context, or none yet.
  template <typename Body>
  void in_context(const Body& body) const {
    push_(context_);
    const auto popping = c10::make_scope_exit([this] {
      CudaHandle popped = nullptr;
      pop_(&popped);
    });
    body();
  }

  std::function<void*()> current_stream_;
  DriverCall<CudaHandle> push_;
  int (*pop_)(CudaHandle*);
  DriverCall<CudaHandle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CudaHandle, void**,
             void**>
      launch_;
  CudaHandle context_ = nullptr;
  std::map<std::string_view, CudaHandle> functions_;
};

}  // namespace

Launcher load_with_driver(const Library& driver, int device, std::function<void*()> current_stream) {
  return DriverLauncher(driver, device, std::move(current_stream));
}

Launcher load_on_cuda(int device) {
  // It is part of torch's stable C interface, so the engine need not link against torch's CUDA libraries.
  const auto read_stream =
      open_torch_library("libtorch_cuda.so").function<int(int, void**)>("aoti_torch_get_current_cuda_stream");
  return load_with_driver(Library("libcuda.so.1"), device, [=] {
    void* stream = nullptr;
    if (read_stream(device, &stream) != 0) throw Error("torch has no current stream on GPU ", device);
    return stream;
  });
}

}  // namespace isoshard
