// Says which tensors the vectorised kernels can take, and describes such tensors to them.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include <cstdint>

#include "kernels/cpu/kernels.h"

namespace isoshard {

inline bool has_format(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

inline kernels::Format format_of(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return kernels::Format::BFloat16;
  return dtype == at::kHalf ? kernels::Format::Float16 : kernels::Format::Float32;
}

// A Python tensor subclass, which may have no memory of its own.
inline bool is_subclass(const at::Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::Python); }

inline bool suits_kernels(const at::Tensor& tensor) {
  return tensor.is_cpu() && has_format(tensor.scalar_type()) && tensor.is_contiguous() && !is_subclass(tensor);
}

inline kernels::Input input_from(const at::Tensor& tensor, std::int64_t first) {
  return {static_cast<const char*>(tensor.const_data_ptr()) + first * tensor.element_size(),
          format_of(tensor.scalar_type())};
}

inline kernels::Output output_from(const at::Tensor& tensor, std::int64_t first) {
  return {static_cast<char*>(tensor.mutable_data_ptr()) + first * tensor.element_size(),
          format_of(tensor.scalar_type())};
}

// Calls `body(first, count)` on torch's threads. Below the grain, waking a thread costs more than it saves.
template <typename Body>
void for_each_chunk(std::int64_t elements, const Body& body) {
  constexpr std::int64_t kGrain = 1 << 16;
  at::parallel_for(0, elements, kGrain,
                   [&](std::int64_t first, std::int64_t end) { body(first, static_cast<std::size_t>(end - first)); });
}

}  // namespace isoshard
