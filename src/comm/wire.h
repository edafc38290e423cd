// Encodes control messages. They pass between copies of one build, so values travel in memory order.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "isoshard/error.h"

namespace isoshard::wire {

// A struct takes part by listing its members: `auto fields() { return std::tie(a, b); }`.
template <typename T>
concept Record = requires(T& record) {
  record.fields();
};

template <typename T>
concept Sequence = requires(T& sequence) {
  sequence.resize(0);
};

template <typename T>
void append(std::string& bytes, const T& value) {
  if constexpr (Record<T>) {
    // `fields` only lends references, which are read here.
    std::apply([&](const auto&... field) { (append(bytes, field), ...); }, const_cast<T&>(value).fields());
  } else if constexpr (std::is_same_v<T, std::string>) {
    append(bytes, static_cast<std::uint32_t>(value.size()));
    bytes += value;
  } else if constexpr (Sequence<T>) {
    append(bytes, static_cast<std::uint32_t>(value.size()));
    for (const auto& element : value) append(bytes, element);
  } else {
    static_assert(std::is_arithmetic_v<T> || std::is_enum_v<T>);
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
}

template <typename T>
void consume(std::string_view& bytes, T& value) {
  const auto require = [&](std::size_t size) {
    if (bytes.size() < size) throw Error("a peer sent a malformed message. Run the same version on every rank.");
  };
  if constexpr (Record<T>) {
    std::apply([&](auto&... field) { (consume(bytes, field), ...); }, value.fields());
  } else if constexpr (Sequence<T>) {
    std::uint32_t size = 0;
    consume(bytes, size);
    require(size);
    if constexpr (std::is_same_v<T, std::string>) {
      value = bytes.substr(0, size);
      bytes.remove_prefix(size);
    } else {
      value.resize(size);
      for (auto& element : value) consume(bytes, element);
    }
  } else {
    require(sizeof(value));
    std::memcpy(&value, bytes.data(), sizeof(value));
    bytes.remove_prefix(sizeof(value));
  }
}

template <typename T>
std::string encode(const T& value) {
  std::string bytes;
  append(bytes, value);
  return bytes;
}

template <typename T>
T decode(std::string_view bytes) {
  T value{};
  consume(bytes, value);
  return value;
}

}  // namespace isoshard::wire
