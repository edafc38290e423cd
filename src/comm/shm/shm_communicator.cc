#include "comm/shm/shm_communicator.h"

#include <cstring>
#include <numeric>

#include "comm/shm/shared_heap.h"
#include "comm/wire.h"
#include "device/bytes.h"

namespace isoshard::shm {
namespace {

// Each rank posts one message, which all the others read.
class BoardControl final : public Control {
 public:
  BoardControl(Board board, int rank, int ranks) : Control(rank, ranks), board_(std::move(board)) {}

  void raise_flag(std::uint64_t flag) override { board_.raise_flag(flag); }
  std::uint64_t highest_flag() override { return board_.highest_flag(); }

  // A wait in shared memory names the rank that is to blame by itself.
  std::string give_up(bool /*is_own_fault*/) noexcept override {
    board_.give_up();
    return {};
  }

 private:
  Bundle combine(Bundle own) override {
    const std::string message = wire::encode(own);
    count_sent(message);
    Bundle all;
    for (const std::string& each : board_.share(message)) all.add(wire::decode<Bundle>(each));
    return all;
  }

  Board board_;
};

// Subgroups share one heap, and take their blocks from it together.
class SharedMemoryCommunicator final : public Communicator {
 public:
  SharedMemoryCommunicator(std::shared_ptr<SharedHeap> heap, int rank, Members members, std::shared_ptr<Meter> meter)
      : Communicator(rank, static_cast<int>(members.size()), std::move(meter)),
        heap_(std::move(heap)),
        members_(std::make_shared<Members>(std::move(members))) {}

  std::int64_t peak_buffer_bytes() const override { return heap_->peak_bytes(); }
  void give_up() noexcept override { heap_->give_up(); }

  std::unique_ptr<Communicator> split(const Members& members) override {
    return std::make_unique<SharedMemoryCommunicator>(heap_, place_in(members), members, meter());
  }

 private:
  Work start_all_gather(const Layout& layout, c10::Device /*device*/, const PieceWriter& write,
                        const at::Tensor& /*destination*/) override {
    const SharedHeap::Block block = heap_->take(rank() == 0 ? layout.whole_bytes() : 0);
    const ByteRange whole = block.portions[members_->front()];
    write(layout.pieces_in_whole(rank()), view_bytes(block.bytes, whole));
    // A forward may write to its weights.
    return heap_->finish_when_all_have_written(
        [result = view_bytes(heap_->private_view(block.bytes), whole)] { return Arrival{result}; });
  }

  // A sender's portion holds its parcels, and then where each begins.
  Work start_all_to_all(const SplitsRef& splits, c10::Device /*device*/, const ParcelWriter& write) override {
    const std::int64_t parcel_bytes = splits->sent_starts.back();
    const std::int64_t index_bytes = ranks() * static_cast<std::int64_t>(sizeof(std::int64_t));
    const SharedHeap::Block block = heap_->take(parcel_bytes + index_bytes);
    const ByteRange own = block.portions[(*members_)[rank()]];
    auto* const memory = static_cast<char*>(block.bytes.mutable_data_ptr());
    write(view_bytes(block.bytes, {own.offset, parcel_bytes}));
    std::memcpy(memory + own.offset + parcel_bytes, splits->sent_starts.data(), index_bytes);
    return heap_->finish_when_all_have_written([block, memory, index_bytes, members = members_, rank = rank()] {
      const auto starts = std::make_shared<std::vector<std::int64_t>>();
      for (const int sender : *members) {
        std::int64_t start = 0;
        std::memcpy(&start, memory + block.portions[sender].end() - index_bytes + rank * sizeof(start), sizeof(start));
        starts->push_back(block.portions[sender].offset + start);
      }
      return Arrival{block.bytes, starts};
    });
  }

  std::shared_ptr<SharedHeap> heap_;
  std::shared_ptr<const Members> members_;
};

}  // namespace

Channels open_channels(const std::shared_ptr<Segment>& segment, int rank, int ranks, std::shared_ptr<Meter> meter,
                       const Settings& settings, int first_rank) {
  Board board(segment, 0, rank, ranks, settings);
  auto heap = std::make_shared<SharedHeap>(segment, board.end(), rank, ranks, settings, first_rank);
  Members all(ranks);
  std::iota(all.begin(), all.end(), 0);
  return {std::make_unique<BoardControl>(std::move(board), rank, ranks),
          std::make_unique<SharedMemoryCommunicator>(std::move(heap), rank, std::move(all), std::move(meter))};
}

}  // namespace isoshard::shm
