// Element-wise loops over raw memory, built once for each instruction set.
//
// Every variant gives the same bits, NaN payloads aside, and no result depends on an element's position.
// The structs hold raw pointers, not spans: a standard template that is instantiated under AVX-512 flags
// could be the copy that the linker keeps for the whole program.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/formats.h"

namespace isoshard::kernels {

// With a divisor of 1:  total = ((previous + terms[0]) + terms[1]) + ...
// Otherwise:            total = previous + ((terms[0] + terms[1]) + ...) / divisor
// Or, if it `divides_each_term`:  total = (previous + terms[0] / divisor) + terms[1] / divisor + ...
// The arithmetic is fp32. The total is rounded to `rounding`, then stored.
struct Fold {
  const Input* terms = nullptr;
  std::size_t term_count = 0;  // At least one.
  Input previous;              // Null data when there is none. It may be the memory of `total`.
  float divisor = 1;
  Format rounding = Format::Float32;
  Output total;
  bool divides_each_term = false;
};

// The most elements that `sum_block` takes.
inline constexpr std::size_t kBlock = 2048;

// The sum of a block's magnitudes, or of its squares, as three doubles that add up to it exactly.
struct BlockSum {
  double parts[3] = {};
  float largest = 0;      // The largest magnitude, or NaN.
  bool is_exact = false;  // False, and no parts, if the block is not finite or spans too many binades.
};

// One AdamW update, in fp32 whatever the formats.
struct AdamStep {
  Output parameter;
  Input gradient;
  Output mean;
  Output mean_square;
  Output largest_mean_square;  // Null data unless AMSGrad is on.
  AdamFactors factors;
};

struct Kernels {
  const char* name;
  void (*cast)(Input from, Output to, std::size_t count);
  void (*fold)(const Fold& fold, std::size_t count);
  void (*scale)(Output values, float factor, std::size_t count);
  BlockSum (*sum_block)(Input values, std::size_t count, bool squares);
  void (*adam)(const AdamStep& step, std::size_t count);
  std::uint64_t (*fingerprint)(const void* data, std::size_t bytes);
  std::uint32_t (*hash_elements)(Input values, std::size_t count, std::uint32_t first_index, float divisor);
};

// The variants that this CPU can run, slowest first. dispatch.cc chooses them at run time.
std::vector<const Kernels*> supported();

const Kernels& fastest();

}  // namespace isoshard::kernels
