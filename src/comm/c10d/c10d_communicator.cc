#include "comm/c10d/c10d_communicator.h"

#include <ATen/ops/_foreach_copy.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "device/buffer_pool.h"
#include "device/bytes.h"
#include "device/fold.h"

namespace isoshard {
namespace {

// Nearly every control message fits in this, and so takes one collective. A longer one takes two.
constexpr std::size_t kShortMessage = 504;

// Fills a record until it arrives. No size has it in its top byte.
constexpr std::uint8_t kSilence = 0xff;

std::vector<at::Tensor> split(const at::Tensor& buffer, const std::vector<std::int64_t>& sizes) {
  std::vector<at::Tensor> parts;
  std::int64_t offset = 0;
  for (const std::int64_t size : sizes) {
    parts.push_back(view_bytes(buffer, {offset, size}));
    offset += size;
  }
  return parts;
}

std::int64_t total(const std::vector<std::int64_t>& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
}

// `parcels` are by owner. An undefined one is in place already.
void unpack(const Layout& layout, const std::vector<at::Tensor>& parcels, const at::Tensor& whole) {
  std::vector<at::Tensor> sources;
  std::vector<at::Tensor> targets;
  for (int owner = 0; owner < layout.ranks(); ++owner) {
    if (!parcels[owner].defined()) continue;
    const std::vector<ByteRange> pieces = layout.pieces_in_parcel(owner);
    const auto note = [&](std::size_t parameter, int /*owner*/, const at::Tensor& bytes) {
      sources.push_back(view_bytes(parcels[owner], pieces[parameter]));
      targets.push_back(bytes);
    };
    write_into_whole(layout, owner, note, whole);
  }
  if (whole.is_cpu() || targets.empty()) {
    for (std::size_t piece = 0; piece < targets.size(); ++piece) cast_into(sources[piece], targets[piece]);
  } else {
    at::_foreach_copy_(targets, sources);  // A few kernels, not one for each piece.
  }
}

// A timeout closes every connection. Then a round's `records`, if there are any, show whose did not arrive.
std::string missing_ranks(c10d::ProcessGroup& control, const at::Tensor& records) {
  const int ranks = c10d_calls::ranks(control);
  std::vector<int> missing = c10d_calls::hang_up(control);
  const auto is_everyone = [&] { return ranks > 2 && std::ssize(missing) == ranks - 1; };
  if (is_everyone() && records.defined()) {
    const auto* first = records.const_data_ptr<std::uint8_t>() + sizeof(std::size_t) - 1;
    std::erase_if(missing, [&](int peer) { return first[records.numel() / ranks * peer] != kSilence; });
  }
  if (missing.empty() || is_everyone()) return {};
  return c10::str(missing.size() == 1 ? "rank " : "ranks ", c10::Join(", ", missing), " did not answer, and ");
}

class C10dCommunicator final : public Communicator {
 public:
  C10dCommunicator(ProcessGroups groups, const Settings& settings)
      : Communicator(c10d_calls::rank(*groups.data), c10d_calls::ranks(*groups.data), settings.threshold_divisor),
        groups_(std::move(groups)),
        settings_(settings) {}

  const char* name() const override { return "c10d"; }
  bool works_in_background() const override { return true; }
  bool sums() const override { return settings_.native_reduction; }
  std::int64_t peak_buffer_bytes() const override { return pool_.peak_bytes(); }
  void give_up() noexcept override { c10d_calls::hang_up(*groups_.control); }

  std::vector<std::string> share(const std::string& message) override {
    std::vector<std::string> messages(ranks());
    const std::size_t longest = share_up_to(short_message(), message, messages);
    if (longest > short_message()) share_up_to(longest, message, messages);
    return messages;
  }

  Transfer gather(const Layout& layout, c10::Device device, const PieceWriter& write) override {
    const bool suits_all_gather = !device.is_cpu() && layout.ranks() == ranks();
    return suits_all_gather ? gather_by_all_gather(layout, device, write) : gather_by_all_to_all(layout, device, write);
  }

  Transfer send(const ParcelSizes& bytes, c10::Device device, const ParcelWriter& write) override {
    std::vector<std::int64_t> send_sizes(ranks());
    std::vector<std::int64_t> receive_sizes(ranks());
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer == rank()) continue;
      send_sizes[peer] = bytes(rank(), peer);
      receive_sizes[peer] = bytes(peer, rank());
    }
    const at::Tensor outgoing = pool_.take(total(send_sizes), device);
    const at::Tensor incoming = pool_.take(total(receive_sizes), device);
    const std::vector<at::Tensor> parcels = split(outgoing, send_sizes);
    for (int peer = 0; peer < ranks(); ++peer) {
      if (send_sizes[peer] > 0) write(peer, parcels[peer]);
    }
    auto wait = c10d_calls::all_to_all(*groups_.data, incoming, receive_sizes, outgoing, send_sizes, settings_);
    return [wait = naming_the_missing(std::move(wait)), incoming, outgoing, receive_sizes] {
      wait();
      return split(incoming, receive_sizes);
    };
  }

  Transfer reduce_scatter(const at::Tensor& parts) override {
    const at::Tensor sum = pool_.take(static_cast<std::int64_t>(parts.nbytes()) / ranks(), parts.device());
    auto wait = c10d_calls::reduce_scatter(*groups_.data, view_flat(sum, parts.scalar_type()), parts, settings_);
    return [wait = naming_the_missing(std::move(wait)), sum, parts] {
      wait();
      return std::vector{sum};
    };
  }

 private:
  std::size_t short_message() const { return threshold(kShortMessage); }

  // Fills in the messages that fit in `capacity`, and returns the size of the longest of all.
  std::size_t share_up_to(std::size_t capacity, const std::string& message, std::vector<std::string>& messages) {
    const auto record = static_cast<std::int64_t>(sizeof(std::size_t) + capacity);
    const at::Tensor all = allocate_bytes(record * ranks(), c10::kCPU).fill_(kSilence);
    // All-to-all takes one hop where Gloo's ring takes one for each rank, and shows who is missing. Long messages
    // follow a short round that has just found all ranks there.
    const bool is_direct = capacity == short_message();
    const at::Tensor mine = allocate_bytes(is_direct ? all.numel() : record, c10::kCPU).zero_();
    std::size_t size = message.size();
    for (std::int64_t offset = 0; offset < mine.numel(); offset += record) {
      char* outgoing = static_cast<char*>(mine.mutable_data_ptr()) + offset;
      std::memcpy(outgoing, &size, sizeof(size));
      message.copy(outgoing + sizeof(size), capacity);
    }
    naming_the_missing(is_direct ? c10d_calls::all_to_all(*groups_.control, all, {}, mine, {}, settings_)
                                 : c10d_calls::all_gather(*groups_.control, all, mine, settings_),
                       all)();

    std::size_t longest = 0;
    for (int peer = 0; peer < ranks(); ++peer) {
      const char* incoming = static_cast<const char*>(all.const_data_ptr()) + peer * record;
      std::memcpy(&size, incoming, sizeof(size));
      if (size <= capacity) messages[peer].assign(incoming + sizeof(size), size);
      longest = std::max(longest, size);
    }
    return longest;
  }

  c10d_calls::Completion naming_the_missing(c10d_calls::Completion wait, at::Tensor records = {}) const {
    return [wait = std::move(wait), control = groups_.control, records = std::move(records)] {
      try {
        wait();
      } catch (const CommunicationFailure& failure) {
        throw CommunicationFailure(missing_ranks(*control, records) + failure.what());
      }
    };
  }

  // Gloo's all-gather copies all the data twice more than its all-to-all does, and no all-gather knows of teams.
  Transfer gather_by_all_to_all(const Layout& layout, c10::Device device, const PieceWriter& write) {
    const int team = layout.ranks();
    const int me = rank() % team;
    const at::Tensor whole = pool_.take(layout.whole_bytes(), device);
    write_into_whole(layout, me, write, whole);
    const auto copy = [&](std::size_t parameter, int owner, const at::Tensor& bytes) {
      cast_into(view_bytes(whole, layout.piece_in_whole(parameter, owner)), bytes);
    };
    Transfer parcels =
        send([&](int sender,
                 int receiver) { return sender / team == receiver / team ? layout.parcel_bytes(sender % team) : 0; },
             device, [&](int /*receiver*/, const at::Tensor& parcel) { write_parcel(layout, me, copy, parcel); });
    return [parcels = std::move(parcels), layout, whole, me, first = rank() - me] {
      std::vector<at::Tensor> received = parcels();
      received.erase(received.begin(), received.begin() + first);
      received[me].reset();
      unpack(layout, received, whole);
      return std::vector{whole};
    };
  }

  Transfer gather_by_all_gather(const Layout& layout, c10::Device device, const PieceWriter& write) {
    const std::int64_t stride = layout.parcel_bytes(0);
    const at::Tensor all = pool_.take(stride * ranks(), device);
    const at::Tensor mine = view_bytes(all, {stride * rank(), stride});
    write_parcel(layout, rank(), write, mine);
    auto wait = c10d_calls::all_gather(*groups_.data, all, mine, settings_);
    return [wait = naming_the_missing(std::move(wait)), layout, all, stride, ranks = ranks()] {
      wait();
      const at::Tensor whole = allocate_bytes(layout.whole_bytes(), all.device());
      unpack(layout, split(all, std::vector(ranks, stride)), whole);
      return std::vector{whole};
    };
  }

  ProcessGroups groups_;
  Settings settings_;
  BufferPool pool_;
};

}  // namespace

std::unique_ptr<Communicator> make_c10d_communicator(ProcessGroups groups, const Settings& settings) {
  return std::make_unique<C10dCommunicator>(std::move(groups), settings);
}

}  // namespace isoshard
