#include "device/side_stream.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <exception>
#include <utility>

namespace isoshard {
namespace {

// Its few short kernels hold up a transfer, so they go before the long ones of the computing.
constexpr int kHighPriority = -1;

}  // namespace

c10::Stream current_stream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

class Fence::State {
 public:
  State(c10::Stream worker, c10::Stream caller, Waiter waiter)
      : event_(worker.device_type()), caller_(caller), waiter_(waiter) {
    event_.record(worker);
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    try {
      if (!was_awaited_) wait(caller_);
    } catch (const std::exception& error) {
      TORCH_WARN("isoshard could not wait for a stream: ", error.what());
    }
  }

  void wait() { wait(current_stream(caller_.device())); }

 private:
  void wait(c10::Stream stream) {
    was_awaited_ = true;
    waiter_ == Waiter::Cpu ? event_.synchronize() : event_.block(stream);
  }

  c10::Event event_;
  c10::Stream caller_;
  Waiter waiter_;
  bool was_awaited_ = false;
};

Fence::Fence(c10::Stream worker, c10::Stream caller, Waiter waiter)
    : state_(std::make_shared<State>(worker, caller, waiter)) {}

void Fence::wait() {
  if (state_) std::exchange(state_, nullptr)->wait();
}

void run_on(std::optional<c10::Stream> stream, const std::function<void()>& work) {
  if (!stream || *stream == current_stream(stream->device())) return work();
  const c10::Stream caller = current_stream(stream->device());
  {
    const c10::StreamGuard guard(*stream);
    Fence(caller, *stream, Waiter::Stream).wait();
    work();
  }
  Fence(*stream, caller, Waiter::Stream).wait();
}

Fence SideStream::run(c10::Device device, Waiter waiter, const std::function<void()>& work) {
  if (device.is_cpu() || (!overlaps_ && waiter == Waiter::Stream)) {
    work();
    return {};
  }
  const c10::Stream caller = current_stream(device);
  if (!stream_ || stream_->device() != caller.device()) {
    stream_ = c10::impl::VirtualGuardImpl(device.type()).getNewStream(caller.device(), kHighPriority);
  }
  const c10::StreamGuard guard(overlaps_ ? *stream_ : caller);
  Fence(caller, guard.current_stream(), Waiter::Stream).wait();
  try {
    work();
  } catch (...) {
    const Fence queued(guard.current_stream(), caller, waiter);  // What failed work has queued is waited for too.
    throw;
  }
  return {guard.current_stream(), caller, waiter};
}

}  // namespace isoshard
