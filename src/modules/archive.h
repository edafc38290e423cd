// One of LibTorch's archives, as a tree that can be read and changed.
#pragma once

#include <torch/serialize/archive.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace isoshard {

struct Archive {
  // Python's `state_dict` shows parameters and buffers, and no other value.
  enum class Role : std::uint8_t { Other, Parameter, Buffer };

  struct Value {
    c10::IValue value;
    Role role = Role::Other;
  };

  std::map<std::string, Value> values;
  std::map<std::string, Archive> folders;

  static Archive from_bytes(const std::string& bytes);
  static Archive from_file(const std::filesystem::path& path);
  std::string to_bytes() const;
  // The old file stays until the new one is on disk.
  void to_file(const std::filesystem::path& path) const;

  // In an order that depends on the names alone. Their parts are joined by dots.
  void for_each(const std::function<void(const std::string& name, c10::IValue&)>& visit,
                const std::string& prefix = "");
  // Of every tensor's bytes. LibTorch's reader does not notice when they have changed.
  std::int64_t checksum();
};

}  // namespace isoshard
