#include "timeline.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>
#include <new>

namespace simulator {
namespace {

// As in CUDA's caching allocator.
constexpr std::align_val_t kBlockAlignment{512};

void join(Clock& clock, const Clock& other) {
  for (const auto& [stream, tick] : other) clock[stream] = std::max(clock[stream], tick);
}

bool covers(const Clock& clock, const Clock& other) {
  return std::all_of(other.begin(), other.end(), [&](const auto& entry) {
    const auto known = clock.find(entry.first);
    return entry.second <= (known == clock.end() ? 0 : known->second);
  });
}

std::int64_t span_of(const at::Tensor& tensor) {
  std::int64_t last = 0;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  return (last + 1) * tensor.element_size();
}

}  // namespace

c10::StreamId& current_stream() {
  thread_local c10::StreamId stream = 0;
  return stream;
}

Timeline& timeline() {
  static auto* const only = new Timeline;  // Tensors are freed until the process ends.
  return *only;
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  void* data = const_cast<void*>(tensor.const_data_ptr());
  at::Tensor alias = at::from_blob(data, tensor.sizes(), tensor.strides(), at::dtype(tensor.scalar_type()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

c10::StreamId Timeline::make_stream() {
  const std::lock_guard lock(mutex_);
  return clocks_.emplace(clocks_.size(), Clock{}).first->first;
}

Clock Timeline::record(c10::StreamId stream) {
  const std::lock_guard lock(mutex_);
  return clocks_[stream];
}

void Timeline::wait(c10::StreamId stream, const Clock& event) {
  const std::lock_guard lock(mutex_);
  join(clocks_[stream], event);
}

void Timeline::wait_on_host(const Clock& event) {
  const std::lock_guard lock(mutex_);
  ++report_.host_waits;
  join(host_, event);
  for (auto& entry : std::exchange(on_their_way_, {})) {
    covers(host_, entry.first) ? entry.second() : on_their_way_.push_back(std::move(entry));
  }
}

Clock Timeline::everything() {
  const std::lock_guard lock(mutex_);
  Clock all;
  for (const auto& [stream, clock] : clocks_) join(all, clock);
  return all;
}

void Timeline::when_reached(c10::StreamId stream, std::function<void()> arrive) {
  const std::lock_guard lock(mutex_);
  on_their_way_.emplace_back(clocks_[stream], std::move(arrive));
}

void* Timeline::allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::lock_guard lock(mutex_);
  auto* data = static_cast<char*>(std::memset(::operator new(bytes, kBlockAlignment), 0xff, bytes));
  const auto size = static_cast<std::int64_t>(bytes);
  blocks_[data] = {size, current_stream(), freed_[current_stream()]};
  report_.peak_bytes = std::max(report_.peak_bytes, report_.live_bytes += size);
  return data;
}

void Timeline::free(void* data) {
  if (data == nullptr) return;
  const std::lock_guard lock(mutex_);
  const Block block = std::move(blocks_.extract(static_cast<char*>(data)).mapped());
  for (const Use& use : block.uses) {
    if (std::count(block.lent_to.begin(), block.lent_to.end(), use.stream) > 0) continue;
    join(freed_[block.stream], {{use.stream, use.tick}});
  }
  report_.live_bytes -= block.bytes;
  ::operator delete(std::memset(data, 0xff, block.bytes), kBlockAlignment);
}

Timeline::Block* Timeline::block_at(const void* address, std::int64_t& offset) {
  auto entry = blocks_.upper_bound(static_cast<const char*>(address));
  if (entry == blocks_.begin()) return nullptr;
  offset = static_cast<const char*>(address) - (--entry)->first;
  return offset < entry->second.bytes ? &entry->second : nullptr;
}

std::pair<const char*, const char*> Timeline::block_around(const char* address, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  std::int64_t offset = 0;
  const Block* block = block_at(address, offset);
  TORCH_CHECK(block != nullptr && offset + static_cast<std::int64_t>(bytes) <= block->bytes,
              "a kernel uses memory that is not allocated on the device");
  return {address - offset, address - offset + block->bytes};
}

void Timeline::lend(const void* data, c10::StreamId stream) {
  const std::lock_guard lock(mutex_);
  std::int64_t offset = 0;
  if (Block* block = block_at(data, offset)) block->lent_to.push_back(stream);
}

void Timeline::use(c10::StreamId stream, const at::Tensor& tensor, bool writes, const std::string& what) {
  if (tensor.is_cpu() || tensor.numel() == 0) return;
  use(stream, tensor.const_data_ptr(), span_of(tensor), writes, what);
}

void Timeline::use(c10::StreamId stream, const void* address, std::int64_t bytes, bool writes,
                   const std::string& what) {
  const std::lock_guard lock(mutex_);
  Clock& clock = clocks_[stream];
  join(clock, host_);
  Use use{0, 0, stream, ++clock[stream], writes, c10::str(what, " on stream ", stream)};
  ++report_.operators[stream];
  for (const auto& [other, count] : stream == 0 ? report_.operators : Clock{}) {
    if (clock[other] < clocks_[other][other]) ++report_.overlapped[other];
  }

  Block* block = block_at(address, use.first);
  TORCH_CHECK(block != nullptr, use.what, " uses memory that was freed");
  use.end = use.first + bytes;
  if (writes && !covers(clock, block->inherited)) {
    complain(c10::str(use.what, " writes to memory of stream ", block->stream, " that may still be in use"));
  }
  for (const Use& earlier : block->uses) {
    const bool conflicts = (writes || earlier.writes) && earlier.first < use.end && use.first < earlier.end;
    if (conflicts && clock[earlier.stream] < earlier.tick) complain(use.what + " races with " + earlier.what);
  }
  std::erase_if(block->uses, [&](const Use& u) {
    return std::tie(u.first, u.end, u.stream, u.writes) == std::tie(use.first, use.end, stream, writes);
  });
  block->uses.push_back(std::move(use));
}

void Timeline::complain(const std::string& race) {
  const std::lock_guard lock(mutex_);
  if (report_.races.size() < 1000 && report_.races.find(race) == std::string::npos) report_.races += race + "\n";
}

Report Timeline::take_report() {
  const std::lock_guard lock(mutex_);
  Clock current = clocks_[current_stream()];
  join(current, host_);
  report_.has_joined = covers(current, everything());
  return std::exchange(report_, {.peak_bytes = report_.live_bytes, .live_bytes = report_.live_bytes});
}

}  // namespace simulator

// For ctypes: one line of JSON, and then one for each race.
extern "C" const char* simulator_take_report() {
  static std::string text;
  const simulator::Report report = simulator::timeline().take_report();
  const auto by_stream = [](const simulator::Clock& counts) {
    std::string pairs;
    for (const auto& [stream, count] : counts) pairs += c10::str(pairs.empty() ? "[" : ",[", stream, ",", count, "]");
    return "[" + pairs + "]";
  };
  text = c10::str("[", report.host_waits, ",", report.peak_bytes, ",", report.has_joined, ",",
                  by_stream(report.operators), ",", by_stream(report.overlapped), "]\n", report.races);
  return text.c_str();
}
