#include "reduce/direct.h"

#include <cstring>

#include "device/bytes.h"
#include "device/segments.h"

namespace isoshard {
namespace {

constexpr std::int64_t kPlaceBytes = sizeof(std::int64_t);

template <typename Visit>
void for_each_touched_row(const at::Tensor& rows, std::int64_t row_bytes, const Visit& visit) {
  const auto* row = static_cast<const char*>(rows.const_data_ptr());
  const std::int64_t count = static_cast<std::int64_t>(rows.nbytes()) / row_bytes;
  for (std::int64_t place = 0; place < count; ++place, row += row_bytes) {
    if (row[0] != 0 || std::memcmp(row, row + 1, row_bytes - 1) != 0) visit(place, row);
  }
}

Extent extent_of_touched_rows(Extent whole, std::int64_t row_capacity, int owners) {
  return {row_capacity * owners, kPlaceBytes + whole.row_bytes};
}

// `rows` is one owner's flat piece of the gradient.
void pack_touched_rows(const at::Tensor& rows, std::int64_t row_bytes, const at::Tensor& piece) {
  auto* record = static_cast<char*>(piece.mutable_data_ptr());
  char* const end = record + piece.numel();
  for_each_touched_row(rows, row_bytes, [&](std::int64_t place, const char* row) {
    std::memcpy(record, &place, kPlaceBytes);
    std::memcpy(record + kPlaceBytes, row, row_bytes);
    record += kPlaceBytes + row_bytes;
  });
  std::memset(record, 0xff, end - record);
}

void unpack_touched_rows(const at::Tensor& piece, std::int64_t row_bytes, const at::Tensor& rows) {
  if (rows.numel() == 0) return;
  auto* first_row = static_cast<char*>(rows.mutable_data_ptr());
  std::memset(first_row, 0, rows.nbytes());
  const auto* records = static_cast<const char*>(piece.const_data_ptr());
  for (std::int64_t at = 0; at < piece.numel(); at += kPlaceBytes + row_bytes) {
    std::int64_t place = 0;
    std::memcpy(&place, records + at, kPlaceBytes);
    if (place < 0) break;
    std::memcpy(first_row + place * row_bytes, records + at + kPlaceBytes, row_bytes);
  }
}

Layout layout_of(const ReadyGradients& ready, const ParameterGroup& group) {
  if (ready.packed.empty()) return group.layouts().among_owners(ready.dtypes);
  std::vector<Extent> extents = group.layouts().extents_for(ready.dtypes);
  for (const PackedTable& table : ready.packed) {
    extents[table.parameter] = extent_of_touched_rows(extents[table.parameter], table.row_capacity, group.owners());
  }
  return {std::move(extents), group.owners()};
}

// One collective has one dtype, so everything travels in the widest.
at::ScalarType widest_real_dtype(const ParameterGroup& group) {
  for (const auto& parameter : group.parameters()) {
    for (const at::ScalarType dtype : {parameter->compute_dtype(), parameter->grad_dtype(parameter->compute_dtype())}) {
      if (c10::toRealValueType(dtype) == at::kDouble) return at::kDouble;
    }
  }
  return at::kFloat;
}

}  // namespace

std::int64_t row_capacity_for(const at::Tensor& gradient, std::int64_t lookups, int owners) {
  const Extent whole = extent_of(gradient.sizes(), gradient.scalar_type());
  const Extent packed = extent_of_touched_rows(whole, lookups, owners);
  if (lookups == 0 || whole.row_bytes == 0 || 2 * packed.rows * packed.row_bytes > whole.rows * whole.row_bytes)
    return 0;
  // A nested backward may have brought more.
  std::int64_t touched = 0;
  for_each_touched_row(gradient, whole.row_bytes, [&](auto, auto) { ++touched; });
  return touched <= lookups ? lookups : 0;
}

DirectPlan::DirectPlan(const ParameterGroup& group, const ByRank<ReadyGradients>& ready)
    : packed_(ready[group.rank()].packed),
      owner_(group.rank() % group.owners()),
      device_(group.device()),
      own_layout_(layout_of(ready[group.rank()], group)),
      sources_(group.parameters().size()) {
  const int first_owner = group.rank() - owner_;
  std::vector<std::int64_t> received(group.owners());
  for (const auto& [first_rank, end_rank, theirs] : ready.runs()) {
    const int first = std::max(first_rank - first_owner, 0);
    const int end = std::min(end_rank - first_owner, group.owners());
    if (first >= end) continue;
    const Layout layout = layout_of(theirs, group);
    std::fill(received.begin() + first, received.begin() + end, layout.parcel_bytes(owner_));
    const bool has_gap = first <= owner_ && owner_ < end;
    add_sources(group, layout, theirs, first, has_gap ? owner_ : end);
    if (!has_gap) continue;
    add_sources(group, layout, theirs, owner_, owner_ + 1);
    add_sources(group, layout, theirs, owner_ + 1, end);
    received[owner_] = 0;
  }
  splits_ = std::make_shared<Splits>(own_layout_.packing({.without = owner_}).parcel_bytes, received);
}

void DirectPlan::add_sources(const ParameterGroup& group, const Layout& layout, const ReadyGradients& theirs, int first,
                             int end) {
  for (std::size_t index = 0; index < sources_.size() && first < end; ++index) {
    const at::ScalarType dtype = theirs.dtypes[index];
    if (dtype == kUnused) continue;
    Source& source =
        sources_[index].emplace_back(Source{first, end - first, layout.pieces_in_parcel(owner_)[index], dtype});
    if (theirs.row_capacity_of(index) == 0) continue;
    const Extent whole = extent_of(group.parameters()[index]->cut_shape(), dtype);
    source.dense = {owned_rows(whole.rows, owner_, group.owners()).count, whole.row_bytes};
  }
}

void DirectPlan::write_parcels(const std::vector<at::Tensor>& terms, const at::Tensor& parcels) const {
  const std::vector<Segment>& segments = own_layout_.packing({.without = owner_}).segments;
  std::vector<at::Tensor> dense = terms;
  for (const PackedTable& table : packed_) {
    const at::Tensor term = std::exchange(dense[table.parameter], {});
    for (const Segment& segment : segments) {
      for (std::int64_t piece = 0; segment.parameter == table.parameter && piece < segment.count; ++piece) {
        const auto owner = static_cast<int>((segment.offset + piece * segment.stride) / segment.bytes);
        pack_touched_rows(owned_piece(term, owner, own_layout_.ranks()),
                          extent_of(term.sizes(), term.scalar_type()).row_bytes,
                          view_bytes(parcels, {segment.packed_offset + piece * segment.packed_stride, segment.bytes}));
      }
    }
  }
  pack(segments, dense, parcels);
}

DirectPlan::OwnPieces DirectPlan::keep_own_pieces(const std::vector<at::Tensor>& terms) const {
  if (device_.is_cpu()) return {terms};
  const at::Tensor parcel = allocate_bytes(own_layout_.parcel_bytes(owner_), device_);
  std::vector<Cast> copies;
  for (std::size_t index = 0; index < terms.size(); ++index) {
    const ByteRange piece = own_layout_.pieces_in_parcel(owner_)[index];
    if (piece.size == 0) continue;
    copies.push_back({owned_piece(terms[index], owner_, own_layout_.ranks()),
                      view_bytes(parcel, piece, terms[index].scalar_type())});
  }
  cast_all(copies);
  return {{}, {parcel, std::make_shared<std::vector<std::int64_t>>(1)}};
}

Pieces DirectPlan::find_terms(const Arrival& arrival, const OwnPieces& own) const {
  Pieces terms(sources_.size());
  for (std::size_t index = 0; index < terms.size(); ++index) {
    for (const Source& source : sources_[index]) {
      const TermRun run(arrival.bytes, arrival.starts, source.first, source.count, source.piece,
                        source.dense ? at::kByte : source.dtype);
      if (source.first == owner_ && own.parcel.bytes.defined()) {
        terms[index].emplace_back(own.parcel.bytes, own.parcel.starts, 0, 1, source.piece, source.dtype);
      } else if (source.first == owner_) {
        terms[index].emplace_back(owned_piece(own.whole[index], owner_, own_layout_.ranks()));
      } else if (!source.dense) {
        terms[index].push_back(run);
      } else {
        for (int sender = 0; sender < run.count(); ++sender) {
          const at::Tensor rows = allocate_bytes(source.dense->rows * source.dense->row_bytes, c10::kCPU);
          unpack_touched_rows(run.term(sender), source.dense->row_bytes, rows);
          terms[index].emplace_back(view_flat(rows, source.dtype));
        }
      }
    }
  }
  return terms;
}

ArrivingPieces send_terms(std::shared_ptr<const DirectPlan> plan, const std::vector<at::Tensor>& terms,
                          Communicator& shards) {
  Work work = shards.all_to_all(plan->splits_, plan->device_,
                                [&](const at::Tensor& parcels) { plan->write_parcels(terms, parcels); });
  DirectPlan::OwnPieces own = plan->keep_own_pieces(terms);
  return {std::move(work), [plan = std::move(plan), own = std::move(own)](const Arrival& arrival) {
            return plan->find_terms(arrival, own);
          }};
}

ArrivingPieces sum_natively(const ParameterGroup& group, const std::vector<at::ScalarType>& grad_dtypes,
                            const std::vector<at::Tensor>& terms, Communicator& shards) {
  const at::ScalarType real = widest_real_dtype(group);
  std::vector<at::ScalarType> dtypes;
  for (std::size_t index = 0; index < terms.size(); ++index) {
    const bool is_complex = c10::isComplexType(group.parameters()[index]->compute_dtype());
    dtypes.push_back(grad_dtypes[index] == kUnused ? kUnused : (is_complex ? c10::toComplexType(real) : real));
  }
  const Layout layout = group.layouts().among_owners(dtypes);
  const std::int64_t bytes = std::max(layout.parcel_bytes(0), kAlignment) * shards.ranks();
  const at::Tensor parts = allocate_bytes(bytes, group.device()).zero_();
  // One parameter is widened at a time.
  for (std::size_t index = 0; index < terms.size(); ++index) {
    std::vector<at::Tensor> wide(terms.size());
    if (terms[index].defined()) wide[index] = terms[index].to(dtypes[index]);
    pack(layout.packing({.is_padded = true}).segments, wide, parts);
  }
  return {shards.reduce_scatter(view_flat(parts, real)),
          [dtypes, pieces = layout.pieces_in_parcel(shards.rank())](const Arrival& sum) {
            Pieces found(dtypes.size());
            for (std::size_t index = 0; index < found.size(); ++index) {
              if (dtypes[index] != kUnused) found[index] = {view_bytes(sum.bytes, pieces[index], dtypes[index])};
            }
            return found;
          }};
}

}  // namespace isoshard
