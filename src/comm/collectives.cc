#include "comm/collectives.h"

#include "device/buffer_pool.h"
#include "device/bytes.h"
#include "device/segments.h"

namespace isoshard {
namespace {

class PackingCommunicator final : public Communicator {
 public:
  // Where `collectives` is a wider group's, this one's place in it.
  struct Embedding {
    Members members;
    int ranks = 0;
  };

  PackingCommunicator(std::shared_ptr<Collectives> collectives, int rank, int ranks, std::shared_ptr<Meter> meter,
                      std::shared_ptr<BufferPool> pool, Embedding embedding)
      : Communicator(rank, ranks, std::move(meter)),
        collectives_(std::move(collectives)),
        pool_(std::move(pool)),
        embedding_(std::move(embedding)) {}

  bool is_embedded() const override { return !embedding_.members.empty(); }
  bool reduces() const override { return !is_embedded(); }
  std::int64_t peak_buffer_bytes() const override { return pool_->peak_bytes(); }
  void give_up() noexcept override { collectives_->give_up(); }

  void connect_pairs(c10::Device device) override {
    if (std::exchange(are_pairs_connected_, true)) return;
    const std::vector<std::int64_t> sizes(ranks(), kAlignment);
    start_all_to_all(std::make_shared<Splits>(sizes, sizes), device, std::mem_fn(&at::Tensor::zero_)).wait();
  }

  std::unique_ptr<Communicator> split(const Members& members) override {
    const std::shared_ptr<Collectives> subgroup = collectives_->subgroup(members);
    return std::make_unique<PackingCommunicator>(subgroup ? subgroup : collectives_, place_in(members), members.size(),
                                                 meter(), pool_, subgroup ? Embedding{} : Embedding{members, ranks()});
  }

 private:
  Work start_all_gather(const Layout& layout, c10::Device device, const PieceWriter& write,
                        const at::Tensor& destination) override {
    // An all-gather would pad every other rank's parcel to the size of the first's.
    if (ranks() > 1 && layout.parcel_bytes(1) == 0 && layout.whole_bytes() > 0 && !is_embedded()) {
      const at::Tensor whole = pool_->take(layout.whole_bytes(), device);
      write(layout.pieces_in_whole(rank()), whole);
      return collectives_->broadcast(whole);
    }
    // Gloo's all-gather copies all the data twice more than its all-to-all does.
    if (device.is_cpu() || is_embedded()) return gather_by_all_to_all(layout, device, write);
    const std::int64_t stride = layout.parcel_bytes(0);
    const at::Tensor parcels = pool_->take(stride * ranks(), device);
    const at::Tensor own = view_bytes(parcels, {stride * rank(), stride});
    write(layout.pieces_in_parcel(rank()), own);
    const bool is_in_place = layout.parameters() == 1 && layout.in_whole(0).size == parcels.numel() &&
                             layout.whole_bytes() == parcels.numel() && layout.piece_in_whole(0, 0).size == stride;
    Work gathering = collectives_->all_gather(parcels, own);
    if (collectives_->is_dry_run() && !layout.is_cut_evenly()) parcels.zero_();  // Padding could be read as NaN.
    if (is_in_place && !destination.defined()) return gathering;
    return std::move(gathering).finished_by([layout, destination, pool = pool_](Work& work) {
      const at::Tensor arrived = work.wait().bytes;
      const at::Tensor whole = destination.defined() ? destination : pool->take(layout.whole_bytes(), arrived.device());
      unpack(layout.packing({.is_padded = true}).segments, arrived, parameters_in(whole, layout));
      return Arrival{whole};
    });
  }

  Work gather_by_all_to_all(const Layout& layout, c10::Device device, const PieceWriter& write) {
    const Packing& others = layout.packing({.without = rank()});
    const std::int64_t bytes = layout.parcel_bytes(rank());
    std::vector<std::int64_t> sent(ranks(), bytes);
    sent[rank()] = 0;
    const at::Tensor whole = pool_->take(layout.whole_bytes(), device);
    write(layout.pieces_in_whole(rank()), whole);
    const auto write_copies = [&](const at::Tensor& parcels) {
      pack(layout.copies_of_parcel(rank()), parameters_in(whole, layout), parcels);
    };
    return start_all_to_all(std::make_shared<Splits>(std::move(sent), others.parcel_bytes), device, write_copies)
        .finished_by([layout, whole, segments = &others.segments](Work& work) {
          unpack(*segments, work.wait().bytes, parameters_in(whole, layout));
          return Arrival{whole};
        });
  }

  Work start_all_to_all(const SplitsRef& splits, c10::Device device, const ParcelWriter& write) override {
    const at::Tensor outgoing = pool_->take(splits->sent_starts.back(), device);
    const at::Tensor incoming = pool_->take(splits->received_starts.back(), device);
    write(outgoing);
    return collectives_->all_to_all(incoming, outgoing, is_embedded() ? widened(*splits) : splits)
        .finished_by([splits](Work& work) {
          return Arrival{work.wait().bytes, {splits, &splits->received_starts}};
        });
  }

  Work start_reduce_scatter(const at::Tensor& parts) override {
    const at::Tensor sum = pool_->take(static_cast<std::int64_t>(parts.nbytes()) / ranks(), parts.device());
    return collectives_->reduce_scatter(view_flat(sum, parts.scalar_type()), parts);
  }

  Work start_all_reduce(const at::Tensor& values, Reduction reduction) override {
    return collectives_->all_reduce(values, reduction);
  }

  SplitsRef widened(const Splits& splits) const {
    std::vector<std::int64_t> sent(embedding_.ranks);
    std::vector<std::int64_t> received(embedding_.ranks);
    for (int peer = 0; peer < ranks(); ++peer) {
      sent[embedding_.members[peer]] = splits.sent[peer];
      received[embedding_.members[peer]] = splits.received[peer];
    }
    return std::make_shared<Splits>(std::move(sent), std::move(received));
  }

  std::shared_ptr<Collectives> collectives_;
  std::shared_ptr<BufferPool> pool_;
  Embedding embedding_;
  bool are_pairs_connected_ = false;
};

}  // namespace

std::unique_ptr<Communicator> make_communicator_over(std::shared_ptr<Collectives> collectives, int rank, int ranks,
                                                     std::shared_ptr<Meter> meter, const Settings& settings) {
  return std::make_unique<PackingCommunicator>(std::move(collectives), rank, ranks, std::move(meter),
                                               std::make_shared<BufferPool>(settings.keep_device_buffers),
                                               PackingCommunicator::Embedding{});
}

}  // namespace isoshard
