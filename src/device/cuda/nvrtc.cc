#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>

#include <array>
#include <vector>

#include "device/cuda/loader.h"
#include "kernels/cuda/source.h"

namespace isoshard {
namespace {

// The library that has this function.
std::filesystem::path file_of(const void* function) {
  Dl_info place{};
  if (dladdr(function, &place) == 0) throw std::runtime_error("a loaded library could not be found");
  return place.dli_fname;
}

constexpr std::array kOptions{"--std=c++20", "--device-as-default-execution-space", "--device-int128",
                              "--ptxas-options=-v",
                              // Each operation rounds once, as on the CPU, and subnormals are kept.
                              "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"};

std::string target_option(int architecture) { return "--gpu-architecture=sm_" + std::to_string(architecture); }

// Torch's libraries know where its copy lies. Which of them needs it depends on the release.
Library open_nvrtc() {
  const Library torch = open_torch_library("libtorch_cuda.so");
  return torch.has("nvrtcCompileProgram") ? torch : open_torch_library("libcaffe2_nvrtc.so");
}

// NVRTC asks for this one by its bare name, and a wheel puts it on no search path.
void open_builtins_beside(const void* nvrtc_function) {
  for (const auto& entry : std::filesystem::directory_iterator(file_of(nvrtc_function).parent_path())) {
    if (entry.path().filename().string().starts_with("libnvrtc-builtins.so.")) static_cast<void>(Library(entry.path()));
  }
}

}  // namespace

Library open_torch_library(const std::string& name) {
  const Library c10_itself("libc10.so");  // It is loaded already, so its name finds it.
  return Library(c10_itself.folder() / name);
}

CompiledKernels compile_kernels(int architecture) {
  using Program = void*;
  using Texts = const char* const*;
  const Library nvrtc = open_nvrtc();
  const auto compile = nvrtc.function<int(Program, int, Texts)>("nvrtcCompileProgram");
  open_builtins_beside(reinterpret_cast<const void*>(compile));
  const auto require = [&](int result, const std::string& log = {}) {
    if (result == 0) return;
    throw std::runtime_error("NVRTC failed for sm_" + std::to_string(architecture) + " with " +
                             nvrtc.function<const char*(int)>("nvrtcGetErrorString")(result) + log);
  };

  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& [name, text] : kernels::cuda::source_files()) {
    names.push_back(name);
    texts.push_back(text);
  }
  Program program = nullptr;
  require(nvrtc.function<int(Program*, const char*, const char*, int, Texts, Texts)>("nvrtcCreateProgram")(
      &program, texts[0], names[0], static_cast<int>(names.size()) - 1, &texts[1], &names[1]));
  const auto destroy = nvrtc.function<int(Program*)>("nvrtcDestroyProgram");
  const auto destroying = c10::make_scope_exit([&] { destroy(&program); });
  const auto output = [&](const std::string& what) {
    std::size_t size = 0;
    require(nvrtc.function<int(Program, std::size_t*)>(("nvrtcGet" + what + "Size").c_str())(program, &size));
    std::string bytes(size, '\0');
    require(nvrtc.function<int(Program, char*)>(("nvrtcGet" + what).c_str())(program, bytes.data()));
    return bytes;
  };

  const std::string target = target_option(architecture);
  std::vector<const char*> options(kOptions.begin(), kOptions.end());
  options.push_back(target.c_str());
  const int result = compile(program, static_cast<int>(options.size()), options.data());
  std::string log = output("ProgramLog");
  std::erase(log, '\0');
  require(result, ": " + log);
  return {output("CUBIN"), output("PTX"), log};
}

std::string describe_compilation(int architecture) {
  const auto read_version = open_nvrtc().function<int(int*, int*)>("nvrtcVersion");
  int major = 0;
  int minor = 0;
  read_version(&major, &minor);
  // The version leaves out the patch, which the library's size shows.
  const auto size = std::filesystem::file_size(file_of(reinterpret_cast<const void*>(read_version)));
  std::string text =
      c10::str("NVRTC ", major, ".", minor, " ", size, " ", target_option(architecture), " ", c10::Join(" ", kOptions));
  for (const auto& [name, source] : kernels::cuda::source_files()) text += c10::str("\n", name, "\n", source);
  return text;
}

}  // namespace isoshard
