// What NVRTC makes of the kernels, and their way through a stand-in for CUDA's driver.
#include "device/cuda/loader.h"

#include <c10/util/ScopeExit.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "../../simulator/timeline.h"
#include "../kernel_test.h"
#include "isoshard/device_kernels.h"

namespace isoshard::kernels {
namespace {

class WithCuda : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(Library("libc10.so").folder() / "libtorch_cuda.so"))
      GTEST_SKIP() << "torch has no CUDA";
  }
};

class WithNvrtc : public WithCuda {
 protected:
  void SetUp() override {
    WithCuda::SetUp();
    if (IsSkipped() || open_torch_library("libtorch_cuda.so").has("nvrtcCompileProgram")) return;
    if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) GTEST_SKIP() << "this torch needs a driver to load its NVRTC";
  }
};

std::size_t count_of(const std::string& text, const std::string& part) {
  std::size_t count = 0;
  for (std::size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

// One kernel's instructions.
std::string ptx_of(const CompiledKernels& compiled, const std::string& name) {
  const std::size_t first = compiled.ptx.find(".entry " + name + "(");
  return first == std::string::npos ? "" : compiled.ptx.substr(first, compiled.ptx.find(".entry ", first + 1) - first);
}

TEST_P(WithNvrtc, TheKernelsSpillNothingAndRoundEveryOperationOnce) {
  const CompiledKernels compiled = compile_kernels(GetParam());
  EXPECT_EQ(count_of(compiled.ptx, ".entry "), 18);
  EXPECT_EQ(count_of(compiled.log, " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"), 18)
      << compiled.log;
  // The assembler may fuse an operation that names no rounding.
  for (const char* forbidden : {".ftz", ".approx", "div.full", "fma.rn.f32", "mad.rn.f32", "add.f32", "sub.f32",
                                "mul.f32", "add.f64", "sub.f64", "mul.f64", ".local"}) {
    EXPECT_EQ(count_of(compiled.ptx, forbidden), 0) << forbidden;
  }
  EXPECT_EQ(count_of(ptx_of(compiled, "isoshardNormSmall") + ptx_of(compiled, "isoshardAdamSmall"), "fma."), 0);
  EXPECT_GT(count_of(ptx_of(compiled, "isoshardFoldSmall"), "add.rn.f32"), 0);
  for (const std::string kernel : {"Copy", "CompareCast", "Fold", "Scale", "PowerSum", "Adam", "HashElements"}) {
    EXPECT_GT(count_of(ptx_of(compiled, "isoshard" + kernel + "Large"), "ld.global.v4."), 0) << kernel;
  }
}

INSTANTIATE_TEST_SUITE_P(Architectures, WithNvrtc, testing::Values(80, 90, 100));

// Each test has an empty cache of its own.
class Loader : public WithNvrtc {
 protected:
  Loader() { setenv("ISOSHARD_CACHE", mkdtemp(folder_.data()), /*replace=*/1); }
  ~Loader() override { std::filesystem::remove_all(folder_); }

  std::vector<std::filesystem::path> cached_files() const {
    return {std::filesystem::directory_iterator(folder_), std::filesystem::directory_iterator()};
  }

 private:
  std::string folder_ = testing::TempDir() + "isoshard-XXXXXX";
};

TEST_F(Loader, LaunchesEveryKernelOnTheCallersStreamAndLeavesNoContextBehind) {
  const Library driver(ISOSHARD_STAND_IN_DRIVER);
  int stream = 0;
  const Launcher launcher = load_with_driver(driver, 0, [&] { return &stream; });
  const KernelChoice choice(&launcher);
  const std::vector<KernelTrial> on_cpu = kernel_trials(c10::kCPU, 9001);
  const std::vector<KernelTrial> through_driver = kernel_trials({simulator::kType, 0}, 9001);
  for (std::size_t trial = 0; trial < on_cpu.size(); ++trial) {
    const std::vector<at::Tensor> expected = on_cpu[trial].run();
    const std::vector<at::Tensor> actual = through_driver[trial].run();
    for (std::size_t index = 0; index < expected.size(); ++index) {
      EXPECT_TRUE(same_bits(actual[index].cpu(), expected[index])) << on_cpu[trial].name;
    }
  }
  EXPECT_EQ(driver.function<void*()>("stand_in_last_stream")(), &stream);
  EXPECT_EQ(driver.function<int()>("stand_in_contexts_pushed")(), 0);
}

std::string failure_to_load(int device) {
  try {
    load_with_driver(Library(ISOSHARD_STAND_IN_DRIVER), device, [] { return nullptr; });
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

TEST_F(Loader, NamesWhatTheDriverOrNvrtcRefused) {
  EXPECT_EQ(count_of(failure_to_load(3), "cuDeviceGet failed with error 101 (invalid device ordinal)"), 1);
  setenv("STAND_IN_ARCHITECTURE", "990", /*replace=*/1);
  const auto restoring = c10::make_scope_exit([] { unsetenv("STAND_IN_ARCHITECTURE"); });
  EXPECT_EQ(count_of(failure_to_load(0), "NVRTC failed for sm_990"), 1);
}

TEST_F(Loader, LoadsWhatAnEarlierProcessCompiledForThatArchitectureAlone) {
  ASSERT_EQ(failure_to_load(0), "");
  const std::filesystem::path file = cached_files().at(0);
  const auto long_ago = std::filesystem::last_write_time(file) - std::chrono::hours(1);
  std::filesystem::last_write_time(file, long_ago);
  EXPECT_EQ(failure_to_load(0), "");
  EXPECT_EQ(cached_files(), std::vector{file});
  EXPECT_EQ(std::filesystem::last_write_time(file), long_ago);

  const std::string key = describe_compilation(90);
  for (const char* part : {"NVRTC 1", "sm_90", "--fmad=false", "kernels/cuda/fold.h", "__global__"}) {
    EXPECT_GT(count_of(key, part), 0) << part;
  }
}

TEST_F(Loader, TheCacheReplacesADamagedFileAndDoesWithoutAFolder) {
  int compilations = 0;
  const auto compile = [&] { return std::string("code\n\0", 6) + std::to_string(++compilations); };
  const std::string first = cached_on_disk("key", compile);
  const std::filesystem::path file = cached_files().at(0);
  EXPECT_EQ(cached_on_disk("key", compile), first);
  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1);
  EXPECT_EQ(cached_on_disk("key", compile).back(), '2');
  EXPECT_EQ(cached_on_disk("key", compile).back(), '2');
  EXPECT_EQ(cached_on_disk("another key", compile).back(), '3');
  setenv("ISOSHARD_CACHE", (file / "below a file").c_str(), /*replace=*/1);
  EXPECT_EQ(cached_on_disk("key", compile).back(), '4');
}

TEST_F(Loader, RanksThatRaceForTheCacheAllGetWholeKernelsAndLeaveOneFile) {
  const std::string code(1 << 18, 'k');
  std::vector<pid_t> ranks(8);
  for (pid_t& rank : ranks) {
    if ((rank = fork()) != 0) continue;
    bool is_whole = true;
    for (int key = 0; key < 10; ++key)
      is_whole &= cached_on_disk(std::to_string(key), [&] { return std::string(code); }) == code;
    _exit(is_whole ? 0 : 1);
  }
  for (const pid_t rank : ranks) {
    int status = -1;
    waitpid(rank, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(cached_files().size(), 10);
}

TEST_F(WithCuda, TorchHasTheCallThatGivesItsStream) {
  EXPECT_TRUE(open_torch_library("libtorch_cuda.so").has("aoti_torch_get_current_cuda_stream"));
}

}  // namespace
}  // namespace isoshard::kernels
