#include "comm/shm/shared_heap.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>

#include "comm/control.h"
#include "comm/wire.h"

namespace isoshard::shm {
namespace {

// Memory that none of this many blocks has touched goes back to the system. It is several steps of a large model, so
// that a steady job never pays for the same pages twice.
constexpr int kShrinkInterval = 4096;

struct Claim {
  std::int64_t bytes = 0;
  std::vector<std::int64_t> released;

  auto fields() { return std::tie(bytes, released); }
};

}  // namespace

SharedHeap::SharedHeap(const std::shared_ptr<Segment>& segment, std::int64_t offset, int rank, int ranks,
                       const Settings& settings, int first_rank)
    : segment_(segment),
      board_(std::make_shared<Board>(segment, offset, rank, ranks, settings, first_rank)),
      rank_(rank),
      ranks_(ranks),
      settings_(settings) {}

SharedHeap::Block SharedHeap::take(std::int64_t bytes) {
  shrink_if_idle();
  Claim own{bytes};
  {
    const std::lock_guard lock(releases_->mutex);
    own.released.swap(releases_->offsets);
  }
  Block block;
  std::int64_t end = 0;
  for (const std::string& message : board_->share(wire::encode(own))) {
    const auto claim = wire::decode<Claim>(message);
    for (const std::int64_t offset : claim.released) count_release(offset);
    block.portions.push_back({end, claim.bytes});
    end = aligned(end + claim.bytes);
  }
  if (settings_.poison_released_memory) board_->await(board_->advance());
  block.bytes = allocate(end);
  return block;
}

// In pages of its own, since a page that this rank has written to in private no longer shows what the others write.
at::Tensor SharedHeap::allocate(std::int64_t bytes) {
  const ByteRange range = arena_.allocate(bytes, page_bytes());
  recent_top_ = std::max(recent_top_, range.end());
  peak_top_ = std::max(peak_top_, range.end());
  try {
    segment_->reserve(board_->end() + range.end());
  } catch (const std::system_error& error) {
    throw CommunicationFailure(std::string("could not ") + error.what() + "; free memory, or wrap smaller units");
  }
  const auto release = [releases = releases_, mapping = segment_, offset = range.offset](void* /*data*/) {
    const std::lock_guard lock(releases->mutex);
    releases->offsets.push_back(offset);
  };
  return at::from_blob(address_of(range.offset), {range.size}, release, at::TensorOptions().dtype(at::kByte));
}

at::Tensor SharedHeap::private_view(const at::Tensor& block) const {
  const std::int64_t offset = static_cast<const char*>(block.const_data_ptr()) - segment_->data();
  const auto forget = [mapping = segment_, offset, block](void* /*data*/) {
    mapping->forget_private_writes(offset, block.numel());
  };
  return at::from_blob(segment_->private_data() + offset, {block.numel()}, forget, block.options());
}

Work SharedHeap::finish_when_all_have_written(std::function<Arrival()> result) const {
  const Board::Step step = board_->advance();
  return {[board = board_, step] { return board->have_all_reached(step); },
          [board = board_, step, result = std::move(result)] {
            board->await(step);
            return result();
          }};
}

// A block is used again only after every rank has let go of it.
void SharedHeap::count_release(std::int64_t offset) {
  if (++release_counts_[offset] < ranks_) return;
  release_counts_.erase(offset);
  const ByteRange range = arena_.release(offset);
  if (settings_.poison_released_memory && rank_ == 0) std::memset(address_of(range.offset), 0xff, range.size);
}

// Safe just before a claim: no rank can allocate past what this one knows of until that claim arrives.
void SharedHeap::shrink_if_idle() {
  if (++blocks_since_shrink_ < std::max(kAlignment, kShrinkInterval / settings_.threshold_divisor)) return;
  segment_->shrink(board_->end() + recent_top_, /*hand_back=*/rank_ == 0);
  blocks_since_shrink_ = 0;
  recent_top_ = arena_.top();
}

}  // namespace isoshard::shm
