// The buffers of a host's transfers, in its shared segment.
//
// Every rank keeps the same books. They stay the same because ranks take buffers together, and tell each other then
// which earlier ones they have let go of.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/shm/board.h"
#include "comm/work.h"
#include "isoshard/settings.h"
#include "layout/arena.h"

namespace isoshard::shm {

class SharedHeap {
 public:
  struct Block {
    at::Tensor bytes;                 // This rank lets go of the block when it dies.
    std::vector<ByteRange> portions;  // In `bytes`, by rank.
  };

  // It takes the segment from `offset` on.
  SharedHeap(const std::shared_ptr<Segment>& segment, std::int64_t offset, int rank, int ranks,
             const Settings& settings, int first_rank = 0);

  // All ranks call it together. The block has a portion of the size that each asked for.
  Block take(std::int64_t bytes);

  // The same memory, but what this rank writes to it stays with this rank, and is gone before the block is reused.
  at::Tensor private_view(const at::Tensor& block) const;

  // Says that this rank has written its part. The work is complete when all have.
  Work finish_when_all_have_written(std::function<Arrival()> result) const;

  std::int64_t peak_bytes() const { return peak_top_; }
  void give_up() const noexcept { board_->give_up(); }

 private:
  // Offsets of the blocks that this rank has let go of. A block's last tensor may die on any thread.
  struct Releases {
    std::mutex mutex;
    std::vector<std::int64_t> offsets;
  };

  char* address_of(std::int64_t offset) const { return segment_->data() + board_->end() + offset; }
  at::Tensor allocate(std::int64_t bytes);
  void count_release(std::int64_t offset);
  void shrink_if_idle();

  std::shared_ptr<Segment> segment_;
  std::shared_ptr<Board> board_;
  int rank_;
  int ranks_;
  Settings settings_;
  std::shared_ptr<Releases> releases_ = std::make_shared<Releases>();
  Arena arena_;
  std::map<std::int64_t, int> release_counts_;
  std::int64_t recent_top_ = 0;
  std::int64_t peak_top_ = 0;
  std::int64_t blocks_since_shrink_ = 0;
};

}  // namespace isoshard::shm
