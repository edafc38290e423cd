#include "comm/communicator.h"

#include "device/bytes.h"

namespace isoshard {
namespace {

class SoloCommunicator final : public Communicator {
 public:
  SoloCommunicator() : Communicator(0, 1, 1) {}

  const char* name() const override { return "solo"; }
  bool works_in_background() const override { return false; }
  std::vector<std::string> share(const std::string& message) override { return {message}; }

  Transfer gather(const Layout& layout, c10::Device device, const PieceWriter& write) override {
    const at::Tensor whole = allocate_bytes(layout.whole_bytes(), device);
    write_into_whole(layout, 0, write, whole);
    return [whole] { return std::vector{whole}; };
  }

  Transfer send(const ParcelSizes& /*bytes*/, c10::Device /*device*/, const ParcelWriter& /*write*/) override {
    return [] { return std::vector<at::Tensor>(1); };
  }
};

}  // namespace

Transfer exchange(Communicator& transport, const std::vector<Layout>& by_sender, c10::Device device,
                  const PieceWriter& write) {
  const int team = by_sender.front().ranks();
  const auto bytes = [&](int sender, int receiver) {
    return sender / team == receiver / team ? by_sender[sender].parcel_bytes(receiver % team) : 0;
  };
  return transport.send(bytes, device, [&](int receiver, const at::Tensor& parcel) {
    write_parcel(by_sender[transport.rank()], receiver % team, write, parcel);
  });
}

void write_into_whole(const Layout& layout, int owner, const PieceWriter& write, const at::Tensor& whole) {
  for (std::size_t parameter = 0; parameter < layout.parameters(); ++parameter) {
    const ByteRange piece = layout.piece_in_whole(parameter, owner);
    if (piece.size > 0) write(parameter, owner, view_bytes(whole, piece));
  }
}

void write_parcel(const Layout& layout, int owner, const PieceWriter& write, const at::Tensor& parcel) {
  const std::vector<ByteRange> pieces = layout.pieces_in_parcel(owner);
  for (std::size_t parameter = 0; parameter < pieces.size(); ++parameter) {
    if (pieces[parameter].size > 0) write(parameter, owner, view_bytes(parcel, pieces[parameter]));
  }
}

std::unique_ptr<Communicator> make_solo_communicator() { return std::make_unique<SoloCommunicator>(); }

}  // namespace isoshard
