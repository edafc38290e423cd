// Work that runs beside the computing on an accelerator. On the CPU it simply runs.
//
// [Memory across streams] An allocator gives a freed buffer straight back to the stream that allocated it. Two rules
// make that safe without `record_stream`, which would let memory use depend on timing:
//   1. A side stream waits for its caller's stream before any work. So the caller may use and free its buffers.
//   2. The caller keeps its own tensors unchanged and alive until it has waited for the work's fence.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

namespace isoshard {

c10::Stream current_stream(c10::Device device);

// Runs the work on that stream, if there is one, and keeps it in order with the current stream's.
void run_on(std::optional<c10::Stream> stream, const std::function<void()>& work);

// Who must wait for a piece of work: the CPU too, if the work reads or writes its memory.
enum class Waiter : std::uint8_t { Stream, Cpu };

// The end of a piece of work. Copies share it, and dropping the last one waits for it.
class Fence {
 public:
  Fence() = default;
  Fence(c10::Stream worker, c10::Stream caller, Waiter waiter);

  bool is_pending() const { return state_ != nullptr; }

  // Whatever the waiter does from now on comes after the work.
  void wait();

 private:
  class State;
  std::shared_ptr<State> state_;
};

class SideStream {
 public:
  // Unless it `overlaps`, work stays on the caller's stream.
  explicit SideStream(bool overlaps) : overlaps_(overlaps) {}

  bool is_beside(c10::Device device) const { return overlaps_ && !device.is_cpu(); }

  [[nodiscard]] Fence run(c10::Device device, Waiter waiter, const std::function<void()>& work);
  // The CPU waits for all the work so far.
  void synchronize(c10::Device device) const {
    (overlaps_ && stream_ ? *stream_ : current_stream(device)).synchronize();
  }

 private:
  bool overlaps_;
  std::optional<c10::Stream> stream_;
};

}  // namespace isoshard
