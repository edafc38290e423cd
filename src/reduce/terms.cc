#include "reduce/terms.h"

#include "device/bytes.h"
#include "device/fold.h"
#include "reduce/touched_rows.h"

namespace isoshard {
namespace {

std::int64_t row_bytes_of(const ParameterGroup& unit, std::size_t parameter, at::ScalarType dtype) {
  return extent_of(unit.parameters()[parameter]->cut_shape(), dtype).row_bytes;
}

Layout layout_of(const ReadyGradients& offer, const ParameterGroup& unit) {
  std::vector<Extent> extents = unit.extents_for(offer.dtypes);
  for (const PackedTable& table : offer.packed) {
    extents[table.parameter] = extent_of_touched_rows(extents[table.parameter], table.row_capacity, unit.owners());
  }
  return {std::move(extents), unit.owners()};
}

at::Tensor term_in(const at::Tensor& piece, const ReadyGradients& offer, std::size_t index, const ParameterGroup& unit,
                   int owner) {
  const at::ScalarType dtype = offer.dtypes[index];
  if (offer.row_capacity_of(index) == 0) return view_flat(piece, dtype);
  const Rows rows = owned_rows(unit.parameters()[index]->cut_shape().front(), owner, unit.owners());
  const at::Tensor dense = allocate_bytes(rows.count * row_bytes_of(unit, index, dtype), c10::kCPU);
  unpack_touched_rows(piece, row_bytes_of(unit, index, dtype), dense);
  return view_flat(dense, dtype);
}

// One collective has one dtype, so everything travels in the widest.
at::ScalarType widest_real_dtype(const ParameterGroup& unit) {
  for (const auto& parameter : unit.parameters()) {
    for (const at::ScalarType dtype : {parameter->compute_dtype(), parameter->grad_dtype(parameter->compute_dtype())}) {
      if (c10::toRealValueType(dtype) == at::kDouble) return at::kDouble;
    }
  }
  return at::kFloat;
}

}  // namespace

ArrivingTerms send_terms(const GroupRef& unit, const std::vector<at::Tensor>& gradients,
                         const std::vector<ReadyGradients>& offers, Communicator& transport, bool copies_own) {
  const int rank = transport.rank();
  const int owners = unit->owners();
  std::vector<Layout> layouts;
  layouts.reserve(offers.size());
  for (const ReadyGradients& offer : offers) layouts.push_back(layout_of(offer, *unit));
  Transfer transfer =
      exchange(transport, layouts, unit->device(), [&](std::size_t index, int owner, const at::Tensor& bytes) {
        const at::Tensor piece = owned_piece(gradients[index], owner, owners);
        if (offers[rank].row_capacity_of(index) > 0) {
          pack_touched_rows(piece, row_bytes_of(*unit, index, piece.scalar_type()), bytes);
        } else {
          cast_into(piece, view_flat(bytes, piece.scalar_type()));
        }
      });
  std::vector<at::Tensor> own(gradients.size());
  for (std::size_t index = 0; index < own.size(); ++index) {
    if (!gradients[index].defined()) continue;
    own[index] = owned_piece(gradients[index], rank % owners, owners);
    if (copies_own) own[index] = own[index].clone();
  }

  return
      [unit, offers, rank, owners, transfer = std::move(transfer), layouts = std::move(layouts), own = std::move(own)] {
        const std::vector<at::Tensor> parcels = transfer();
        const int owner = rank % owners;
        Terms terms(own.size());
        for (int sender = rank - owner; sender < rank - owner + owners; ++sender) {
          const std::vector<ByteRange> pieces = layouts[sender].pieces_in_parcel(owner);
          for (std::size_t index = 0; index < terms.size(); ++index) {
            if (offers[sender].dtypes[index] == kUnused) continue;
            terms[index].push_back(sender == rank ? own[index]
                                                  : term_in(view_bytes(parcels[sender], pieces[index]), offers[sender],
                                                            index, *unit, owner));
          }
        }
        return terms;
      };
}

ArrivingTerms sum_natively(const ParameterGroup& unit, const std::vector<at::Tensor>& gradients,
                           const std::vector<bool>& is_used, Communicator& transport) {
  const at::ScalarType real = widest_real_dtype(unit);
  std::vector<at::ScalarType> dtypes;
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const bool is_complex = c10::isComplexType(unit.parameters()[index]->compute_dtype());
    dtypes.push_back(!is_used[index] ? kUnused : (is_complex ? c10::toComplexType(real) : real));
  }
  const Layout layout = unit.layout_for(dtypes);
  const std::int64_t stride = std::max(layout.parcel_bytes(0), kAlignment);
  const at::Tensor parts = allocate_bytes(stride * transport.ranks(), unit.device()).zero_();
  const auto write = [&](std::size_t index, int owner, const at::Tensor& bytes) {
    if (!gradients[index].defined()) return;
    cast_into(owned_piece(gradients[index], owner, unit.owners()), view_flat(bytes, dtypes[index]));
  };
  for (int rank = 0; rank < transport.ranks(); ++rank) {
    write_parcel(layout, rank % unit.owners(), write, view_bytes(parts, {stride * rank, stride}));
  }

  return [transfer = transport.reduce_scatter(view_flat(parts, real)), dtypes,
          pieces = layout.pieces_in_parcel(transport.rank() % unit.owners())] {
    const at::Tensor sum = transfer().front();
    Terms terms(dtypes.size());
    for (std::size_t index = 0; index < terms.size(); ++index) {
      if (dtypes[index] != kUnused) terms[index] = {view_bytes(sum, pieces[index], dtypes[index])};
    }
    return terms;
  };
}

}  // namespace isoshard
