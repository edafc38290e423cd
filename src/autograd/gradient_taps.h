// Takes one parameter's gradient out of autograd, at the last point where no user can miss it.
//
//   lookups --> sink --> the copy's accumulator --> the parameter's accumulator
//   other uses of the copy --^                        ^-- uses of the parameter itself
//
// Ordinarily each gradient is taken where it first arrives, in its own dtype. If the user watches a later point,
// through a hook or `autograd.grad`, it travels on to there. The edge to the parameter also lets `backward(inputs=...)`
// find the copy.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "autograd/torch_internals.h"

namespace isoshard {

// The sum in fp32 or wider. If one is undefined, the other as it is. It may change `total`, if nothing else holds that.
at::Tensor add_widened(const at::Tensor& total, const at::Tensor& term);

// One rank's gradient for one parameter in one backward, between autograd and the exchange: rule 1 of docs/numerics.md.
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

class GradientTaps : public std::enable_shared_from_this<GradientTaps> {
 public:
  // Runs `accept` if this backward's gradients count. Autograd's threads call it.
  using Gate = std::function<void(const std::function<void()>& accept)>;

  struct Setting {
    std::string name;
    bool is_replicated;
    c10::Device compute_device;
    Gate gate;
    std::function<at::Tensor(const at::Tensor&)> unwrap;
    bool unwraps_plain_gradients;
  };

  explicit GradientTaps(Setting setting) : setting_(std::move(setting)) {}

  // `parameter` is what users hold, and `copy` is what the forward computes with, if that is another tensor.
  // Both must require a gradient. Either may be undefined, which leaves its tap as it is.
  void tap(const at::Tensor& parameter, const at::Tensor& copy);
  bool has_parameter() const { return parameter_.node != nullptr; }
  void let_go_of_parameter();
  // For before a forward, so that the gradient arrives on that forward's stream.
  void follow_current_stream();

  // As in plain PyTorch, a parameter that was frozen after its forward gets nothing.
  void set_frozen(bool is_frozen) { is_frozen_ = is_frozen; }

  // `leaf` is what the forward computes with.
  bool is_accumulator(const internals::Node* node) const { return first().node.get() == node; }
  bool is_tapping(const at::Tensor& leaf) const {
    return first().node && internals::has_accumulator(leaf, *first().node);
  }
  at::Tensor lookup_sink(const at::Tensor& leaf, at::ScalarType dtype);

  bool awaits_gradient(const internals::GraphTask& task) const;

  // What a backward's graph says of this parameter's gradient, before any of it has run.
  struct Outlook {
    std::uint64_t ways = 0;  // A bit for each tap that will fire, and for each that a user watches. Zero for none.
    internals::Sequence last_to_run = internals::kUnordered;
    std::int64_t lookup_rows = 0;  // Zero unless they are known.
  };
  Outlook outlook(const internals::GraphTask& task, const internals::GraphTask::Feeds& feeds) const;

  // Users' hooks on an accumulator wait until the exchange has put the gradient into `.grad`.
  void note_exchanged() { is_exchanged_ = true; }
  void announce_gradient();

  void receive(LocalGradient::Source source, const at::Tensor& gradient);
  LocalGradient& gradient() { return gradient_; }

 private:
  static constexpr int kNever = -1;

  struct Tap {
    internals::NodeRef node;  // Held, so that every graph uses this one.
    int fired_in = kNever;    // A backward's id.
  };

  const Tap& first() const { return copy_.node ? copy_ : parameter_; }
  bool passes_on() const;
  bool has_post_hooks() const;
  void deliver(LocalGradient::Source source, const at::Tensor& gradient);
  bool take_from_lookups(const at::Tensor& gradient);
  at::Tensor route_from_copy(const at::Tensor& gradient);
  bool take_from_parameter(const at::Tensor& gradient);

  Setting setting_;
  bool is_frozen_ = false;
  Tap copy_;
  Tap parameter_;
  std::vector<std::int64_t> parameter_shape_;
  c10::Device parameter_device_ = c10::kCPU;
  at::Tensor sink_;

  // The sum over lookups, on its way round the copy, whose dtype would round it.
  at::Tensor passing_lookups_;
  int lookups_passed_in_ = kNever;
  int copy_passed_in_ = kNever;

  LocalGradient gradient_;
  bool is_exchanged_ = false;
  at::Tensor for_post_hooks_;  // This rank's latest gradient.
};

}  // namespace isoshard
