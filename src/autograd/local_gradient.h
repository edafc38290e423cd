// One rank's gradient for one parameter in one backward, between autograd and the exchange: rule 1 of docs/numerics.md.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace isoshard {

// The sum in fp32 or wider. If one is undefined, the other as it is. It may change `total`, if nothing else holds that.
at::Tensor add_widened(const at::Tensor& total, const at::Tensor& term);

class LocalGradient {
 public:
  enum class Source : std::uint8_t {
    Lookups,   // The fp32 sum over embedding lookups.
    Gathered,  // Every other use of the gathered parameter.
    Stored,    // Uses of a replicated parameter itself, and whatever has passed through the parameter's hooks.
  };

  void add(Source source, const at::Tensor& gradient);
  bool is_empty() const;
  bool is_from_lookups_alone() const;

  // Everything so far, in the dtype that autograd gave it unless parts had to be added.
  at::Tensor take();

  // The gradients that came with a graph of their own, from a backward with `create_graph`.
  std::vector<at::Tensor> take_history() { return std::exchange(history_, {}); }

  void discard() { *this = {}; }

 private:
  std::array<at::Tensor, 3> parts_;
  std::vector<at::Tensor> history_;
};

}  // namespace isoshard
