// Takes the place of the real segment at link time. ThreadSanitizer follows addresses, so the ranks must be threads
// that share one mapping. Every look at the shared memory may also be delayed, by a seed.
#include <array>
#include <random>
#include <thread>

#include "comm/shm/segment.h"

namespace isoshard::shm {
namespace {

alignas(4096) std::array<char, 32 << 20> memory;
thread_local std::minstd_rand delays;

}  // namespace

Segment::Segment(Descriptor file, int rank)
    : file_(std::move(file)), capacity_(memory.size()), data_(memory.data()), private_data_(memory.data()) {
  delays.seed(rank + 1);
}

Segment::~Segment() = default;

char* Segment::data() const {
  if (delays() % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(delays() % 3000));
  return data_;
}

void Segment::reserve(std::int64_t bytes) {
  if (bytes > capacity_) throw std::system_error(ENOMEM, std::generic_category());
}

void Segment::forget_private_writes(std::int64_t /*offset*/, std::int64_t /*bytes*/) const noexcept {}
void Segment::shrink(std::int64_t /*bytes*/, bool /*hand_back*/) {}
bool Segment::is_present(int /*other_rank*/) const { return true; }

}  // namespace isoshard::shm
