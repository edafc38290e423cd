// One of LibTorch's archives, as a tree that can be read and changed.
#pragma once

#include <torch/serialize/archive.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace isoshard {

inline constexpr const char* kModel = "model";
// It stays one value, even if it is a dictionary.
inline constexpr const char* kExtra = "extra";

struct Archive {
  std::map<std::string, c10::IValue> values;
  std::map<std::string, Archive> folders;

  // As `torch::serialize` has it, which optimizers read and write. It can hold code, so read only what `to_bytes` or an
  // optimizer has just written.
  static Archive from_bytes(const std::string& bytes);
  std::string to_bytes() const;

  // As `torch::pickle_save` has it, which Python's `torch.load` reads: newer Pythons cannot read the other.
  // A file from `torch::save` becomes the folder `kModel`. Reading runs no code from the file.
  // The old file stays until the new one is on disk.
  static Archive from_file(const std::filesystem::path& path);
  void to_file(const std::filesystem::path& path) const;

  // In an order that depends on the names alone. Their parts are joined by dots.
  void for_each(const std::function<void(const std::string& name, c10::IValue&)>& visit,
                const std::string& prefix = "");
  // Of every tensor's bytes. LibTorch's reader does not notice when they have changed.
  std::int64_t checksum();
};

}  // namespace isoshard
