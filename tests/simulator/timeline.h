// The rules of a simulated accelerator. Its operators run at once, on the CPU, but each is entered on a stream, and
// this finds every pair that a GPU would be free to run in the other order.
//
//   - Two streams race if one writes bytes that the other uses, with no event between them.
//   - Freed memory goes straight back to the stream that allocated it, as in CUDA's caching allocator. Any freed
//     block might be the next one handed out, so a new block inherits the uses of all of them.
//   - A copy to pinned memory arrives only when the host has waited for it. Until then that memory holds NaN.
//     Pinned memory that is being copied from must stay as it is.
//
// Threading: any thread may call it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace simulator {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

// How many operators of each stream are known to have finished.
using Clock = std::map<c10::StreamId, std::int64_t>;

c10::StreamId& current_stream();

struct Report {
  std::string races;
  std::int64_t host_waits = 0;
  std::int64_t peak_bytes = 0;
  std::int64_t live_bytes = 0;
  bool has_joined = false;  // The current stream comes after all work, as it must at the end of a graph's capture.
  Clock operators;
  // Operators of the default stream that were queued while another stream's were not known to have finished.
  Clock overlapped;
};

class Timeline {
 public:
  c10::StreamId make_stream();
  Clock record(c10::StreamId stream);
  void wait(c10::StreamId stream, const Clock& event);
  void wait_on_host(const Clock& event);
  Clock everything();

  // Runs `arrive` when the host learns that the stream has come this far.
  void when_reached(c10::StreamId stream, std::function<void()> arrive);

  void* allocate(std::size_t bytes);
  void free(void* data);
  // `record_stream`: the allocator will wait for that stream before it reuses the block.
  void lend(const void* data, c10::StreamId stream);

  void use(c10::StreamId stream, const at::Tensor& tensor, bool writes, const std::string& what);
  void use(c10::StreamId stream, const void* address, std::int64_t bytes, bool writes, const std::string& what);
  // Its first byte and its end. It throws unless one block has all of these bytes.
  std::pair<const char*, const char*> block_around(const char* address, std::size_t bytes);
  void complain(const std::string& race);

  // Since the last call.
  Report take_report();

 private:
  struct Use {
    std::int64_t first;
    std::int64_t end;
    c10::StreamId stream;
    std::int64_t tick;
    bool writes;
    std::string what;
  };
  struct Block {
    std::int64_t bytes;
    c10::StreamId stream;
    Clock inherited;
    std::vector<Use> uses;
    std::vector<c10::StreamId> lent_to;
  };

  Block* block_at(const void* address, std::int64_t& offset);

  std::recursive_mutex mutex_;
  std::map<c10::StreamId, Clock> clocks_{{0, {}}};
  Clock host_;
  std::map<const char*, Block> blocks_;
  std::map<c10::StreamId, Clock> freed_;
  std::vector<std::pair<Clock, std::function<void()>>> on_their_way_;
  Report report_;
};

Timeline& timeline();

// The same memory, as a CPU tensor.
at::Tensor on_host(const at::Tensor& tensor);

}  // namespace simulator
