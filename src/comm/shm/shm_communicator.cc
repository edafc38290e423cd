#include "comm/shm/shm_communicator.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "comm/shm/board.h"
#include "comm/wire.h"
#include "device/bytes.h"
#include "layout/arena.h"

namespace isoshard::shm {
namespace {

// Memory that no buffer has touched for this many messages goes back to the system. It is several steps of a
// large model, so that a steady job never pays for the same pages twice.
constexpr int kShrinkInterval = 4096;

// Offsets of the buffers that this rank has let go of. A buffer's last tensor may die on any thread.
class Releases {
 public:
  void add(std::int64_t offset) {
    const std::lock_guard lock(mutex_);
    offsets_.push_back(offset);
  }

  std::vector<std::int64_t> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(offsets_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<std::int64_t> offsets_;
};

struct Message {
  std::string text;
  std::vector<std::int64_t> released;

  auto fields() { return std::tie(text, released); }
};

// Every rank keeps the same books for the arena. They stay the same because allocations follow the common order of
// calls, and releases count only once they have been announced in a message.
class SharedMemoryCommunicator final : public Communicator {
 public:
  SharedMemoryCommunicator(std::shared_ptr<Segment> segment, int rank, int ranks, const Settings& settings)
      : Communicator(rank, ranks, settings.threshold_divisor),
        segment_(std::move(segment)),
        board_(std::make_shared<Board>(segment_, rank, ranks, settings.timeout.value_or(kDefaultTimeout),
                                       settings.check_interrupt)),
        poison_(settings.poison_released_memory) {}

  const char* name() const override { return "shm"; }
  bool works_in_background() const override { return false; }
  std::int64_t peak_buffer_bytes() const override { return peak_top_; }
  void give_up() noexcept override { board_->give_up(); }

  std::vector<std::string> share(const std::string& text) override {
    shrink_if_idle();
    std::vector<std::string> texts;
    const std::string mine = wire::encode(Message{text, releases_->take()});
    for (Message& message : wire::decode_each<Message>(board_->share(mine, threshold(Board::kMostLetterBytes)))) {
      for (const std::int64_t offset : message.released) count_release(offset);
      texts.push_back(std::move(message.text));
    }
    if (poison_) board_->await(board_->advance());
    return texts;
  }

  Transfer gather(const Layout& layout, c10::Device /*device*/, const PieceWriter& write) override {
    const int team = layout.ranks();
    const std::int64_t bytes = layout.whole_bytes();
    // In pages of its own, since a page that this rank has written to no longer shows what the others write.
    const ByteRange range = allocate(bytes * (ranks() / team), page_bytes());
    const at::Tensor buffer = tensor_over(range);
    const ByteRange ours{bytes * (rank() / team), bytes};
    write_into_whole(layout, rank() % team, write, view_bytes(buffer, ours));
    return publish({view_bytes(private_view(range, buffer), ours)});
  }

  Transfer send(const ParcelSizes& bytes, c10::Device /*device*/, const ParcelWriter& write) override {
    std::vector<ByteRange> outgoing(ranks());
    std::vector<ByteRange> incoming(ranks());
    ByteRange parcel;
    for (int sender = 0; sender < ranks(); ++sender) {
      for (int owner = 0; owner < ranks(); ++owner) {
        if (owner == sender) continue;
        parcel = {parcel.end(), bytes(sender, owner)};
        if (sender == rank()) outgoing[owner] = parcel;
        if (owner == rank()) incoming[sender] = parcel;
      }
    }
    const at::Tensor buffer = tensor_over(allocate(parcel.end(), kAlignment));
    std::vector<at::Tensor> parcels;
    for (int peer = 0; peer < ranks(); ++peer) {
      if (outgoing[peer].size > 0) write(peer, view_bytes(buffer, outgoing[peer]));
      parcels.push_back(view_bytes(buffer, incoming[peer]));
    }
    return publish(std::move(parcels));
  }

 private:
  char* address_of(std::int64_t offset) const { return segment_->data() + board_->bytes() + offset; }

  ByteRange allocate(std::int64_t bytes, std::int64_t alignment) {
    const ByteRange range = arena_.allocate(bytes, alignment);
    recent_top_ = std::max(recent_top_, range.end());
    peak_top_ = std::max(peak_top_, range.end());
    try {
      segment_->reserve(board_->bytes() + range.end());
    } catch (const std::system_error& error) {
      throw CommunicationFailure(std::string("could not ") + error.what() + "; free memory, or wrap smaller units");
    }
    return range;
  }

  // The range is released when the tensor dies.
  at::Tensor tensor_over(ByteRange range) {
    const auto release = [releases = releases_, mapping = segment_, offset = range.offset](void* /*data*/) {
      releases->add(offset);
    };
    return at::from_blob(address_of(range.offset), {range.size}, release, at::TensorOptions().dtype(at::kByte));
  }

  // A forward may write to its weights. The writes stay with this rank, and are gone before `buffer` is released.
  at::Tensor private_view(ByteRange range, const at::Tensor& buffer) {
    const std::int64_t offset = board_->bytes() + range.offset;
    const auto forget = [mapping = segment_, offset, range, buffer](void* /*data*/) {
      mapping->forget_private_writes(offset, range.size);
    };
    return at::from_blob(segment_->private_data() + offset, {range.size}, forget, buffer.options());
  }

  Transfer publish(std::vector<at::Tensor> buffers) {
    return [board = board_, step = board_->advance(), buffers = std::move(buffers)] {
      board->await(step);
      return buffers;
    };
  }

  // A buffer is used again only after every rank has let go of it.
  void count_release(std::int64_t offset) {
    if (++release_counts_[offset] < ranks()) return;
    release_counts_.erase(offset);
    const ByteRange range = arena_.release(offset);
    if (poison_ && rank() == 0) std::memset(address_of(range.offset), 0xff, range.size);
  }

  // Safe just before a message: no rank can allocate past what this one knows of until that message arrives.
  void shrink_if_idle() {
    if (++messages_since_shrink_ < threshold(kShrinkInterval)) return;
    segment_->shrink(board_->bytes() + recent_top_, /*hand_back=*/rank() == 0);
    messages_since_shrink_ = 0;
    recent_top_ = arena_.top();
  }

  std::shared_ptr<Segment> segment_;
  std::shared_ptr<Board> board_;
  std::shared_ptr<Releases> releases_ = std::make_shared<Releases>();
  bool poison_;
  Arena arena_;
  std::map<std::int64_t, int> release_counts_;
  std::int64_t recent_top_ = 0;
  std::int64_t peak_top_ = 0;
  int messages_since_shrink_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> make_communicator(std::shared_ptr<Segment> segment, int rank, int ranks,
                                                const Settings& settings) {
  return std::make_unique<SharedMemoryCommunicator>(std::move(segment), rank, ranks, settings);
}

}  // namespace isoshard::shm
