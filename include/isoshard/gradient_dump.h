// Writes whole gradients as safetensors, one tensor at a time, with what `isoshard compare` needs to judge them.
// docs/parity.md has the format.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/version.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace isoshard {

struct DumpedRun {
  int ranks = 1;
  std::string wrapper;                               // "plain", "ddp", "fsdp2" or "isoshard".
  std::vector<std::string> layers;                   // The classes of all the model's modules.
  std::map<std::string, std::string> hardware = {};  // What the bits depend on in the device and in NCCL.
  std::string torch = TORCH_VERSION;                 // One build of the extension may serve several patches.
};

struct DumpedParameter {
  std::vector<std::string> names;  // A tied parameter has several, and is written under the first.
  std::string layer;
  std::optional<at::ScalarType> compute_dtype;   // Unset where autocast may have chosen it.
  std::optional<at::ScalarType> gradient_dtype;  // Unset if there is no gradient.
};

// By the name of a dtype, a hash of the weight rounded to it, so that runs which store other dtypes can be matched.
std::map<std::string, std::string> weight_hashes(const at::Tensor& weight);

// Describe every parameter, then write every gradient, then finish. Until then, a file at the path stays as it is.
// It replaces an earlier dump, and refuses any other file.
class GradientDump {
 public:
  GradientDump(std::filesystem::path path, DumpedRun run);
  GradientDump(const GradientDump&) = delete;
  GradientDump& operator=(const GradientDump&) = delete;
  ~GradientDump();

  void describe(const DumpedParameter& parameter, const at::Tensor& weight);
  void write(const std::string& name, const at::Tensor& gradient);
  void finish();

 private:
  struct Place {
    std::string name;
    at::ScalarType dtype;
    std::vector<std::int64_t> shape;
    std::int64_t offset = 0;
  };

  void write_header();
  void require_written();

  std::filesystem::path path_;
  std::filesystem::path scratch_;
  DumpedRun run_;
  std::ofstream file_;
  std::vector<std::string> descriptions_;
  std::map<std::string, Place> unwritten_;
  std::int64_t data_start_ = 0;
};

}  // namespace isoshard
