// Bytes on their way: what every collective returns.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace isoshard {

// It is valid for as long as it is held.
struct Arrival {
  at::Tensor bytes;
  // After an all-to-all: where in `bytes` each sender's parcel begins.
  std::shared_ptr<const std::vector<std::int64_t>> starts;
};

// Wait for it once, or drop it to do without the result. Either way, nothing reuses its buffers until it is complete.
class Work {
 public:
  Work() = default;
  explicit Work(Arrival arrived) : wait_([arrived = std::move(arrived)] { return arrived; }) {}
  Work(std::function<bool()> is_complete, std::function<Arrival()> wait)
      : is_complete_(std::move(is_complete)), wait_(std::move(wait)) {}

  // It never blocks.
  bool is_complete() const { return !is_complete_ || is_complete_(); }

  // On an accelerator, only the current stream waits. Throws `CommunicationFailure`.
  Arrival wait() { return std::exchange(*this, {}).wait_(); }

  // The same work, whose wait is `around(work)`.
  template <typename Around>
  Work finished_by(Around around) && {
    return {std::move(is_complete_),
            [inner = Work({}, std::move(wait_)), around = std::move(around)]() mutable { return around(inner); }};
  }

 private:
  std::function<bool()> is_complete_;
  std::function<Arrival()> wait_;
};

}  // namespace isoshard
