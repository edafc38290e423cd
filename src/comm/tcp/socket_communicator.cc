// Gloo packs what it sends, and hands each collective through two of its threads. This does neither.
#include <numeric>

#include "comm/tcp/sockets.h"
#include "comm/tcp/transfers.h"
#include "device/buffer_pool.h"

namespace isoshard::tcp {
namespace {

iovec piece_of(const at::Tensor& buffer, ByteRange range) {
  require_within(buffer, range);
  return {static_cast<char*>(buffer.data_ptr()) + range.offset, static_cast<std::size_t>(range.size)};
}

class SocketCommunicator final : public Communicator {
 public:
  struct Shared {
    std::shared_ptr<Transfers> among_all;
    std::shared_ptr<Transfers> within_host;
    BufferPool pool{/*keeps_device_buffers=*/false};
  };

  // `peers` has each member's rank in the whole group.
  SocketCommunicator(std::shared_ptr<Shared> shared, int rank, Members peers, std::shared_ptr<Meter> meter)
      : Communicator(rank, static_cast<int>(peers.size()), std::move(meter)),
        shared_(std::move(shared)),
        peers_(std::move(peers)) {}

  std::int64_t peak_buffer_bytes() const override { return shared_->pool.peak_bytes(); }

  void give_up() noexcept override {
    shared_->among_all->hang_up();
    shared_->within_host->hang_up();
  }

  std::unique_ptr<Communicator> split(const Members& members) override {
    Members peers;
    for (const int member : members) peers.push_back(peers_[member]);
    return std::make_unique<SocketCommunicator>(shared_, place_in(members), std::move(peers), meter());
  }

 private:
  Work start_all_gather(const Layout& layout, c10::Device device, const PieceWriter& write,
                        const at::Tensor& /*destination*/) override {
    const at::Tensor whole = shared_->pool.take(layout.whole_bytes(), device);
    write(layout.pieces_in_whole(rank()), whole);
    const auto pieces_from = [&](int owner) {
      std::vector<iovec> pieces;
      for (const ByteRange& range : layout.pieces_in_whole(owner)) pieces.push_back(piece_of(whole, range));
      return pieces;
    };
    const std::vector<iovec> own = pieces_from(rank());
    return start({whole}, {}, [&](int member) { return Message{peers_[member], own, pieces_from(member)}; });
  }

  Work start_all_to_all(const SplitsRef& splits, c10::Device device, const ParcelWriter& write) override {
    const at::Tensor outgoing = shared_->pool.take(splits->sent_starts.back(), device);
    const at::Tensor incoming = shared_->pool.take(splits->received_starts.back(), device);
    write(outgoing);
    const auto message_for = [&](int member) {
      return Message{peers_[member],
                     {piece_of(outgoing, {splits->sent_starts[member], splits->sent[member]})},
                     {piece_of(incoming, {splits->received_starts[member], splits->received[member]})}};
    };
    const Message own = message_for(rank());
    std::copy_n(static_cast<char*>(own.sent[0].iov_base), own.sent[0].iov_len,
                static_cast<char*>(own.received[0].iov_base));
    return start({incoming, {splits, &splits->received_starts}}, {outgoing}, message_for);
  }

  // Each rank begins with its next neighbour, so that they do not all send to the first.
  template <typename MessageFor>
  Work start(Arrival result, std::vector<at::Tensor> sources, const MessageFor& message_for) {
    std::vector<Message> messages;
    for (int step = 1; step < ranks(); ++step) messages.push_back(message_for((rank() + step) % ranks()));
    Transfers& transfers = is_within_host() ? *shared_->within_host : *shared_->among_all;
    return transfers.start(std::move(messages), std::move(result), std::move(sources));
  }

  std::shared_ptr<Shared> shared_;
  Members peers_;
};

}  // namespace

std::unique_ptr<Communicator> make_communicator(int rank, std::map<int, Descriptor> to_all,
                                                std::map<int, Descriptor> within_host, std::shared_ptr<Meter> meter,
                                                const Settings& settings) {
  Members peers(to_all.size() + 1);
  std::iota(peers.begin(), peers.end(), 0);
  const auto shared = std::make_shared<SocketCommunicator::Shared>();
  shared->among_all = std::make_shared<Transfers>(std::move(to_all), settings);
  shared->within_host =
      within_host.empty() ? shared->among_all : std::make_shared<Transfers>(std::move(within_host), settings);
  return std::make_unique<SocketCommunicator>(shared, rank, std::move(peers), std::move(meter));
}

}  // namespace isoshard::tcp
