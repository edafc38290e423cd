#include "reduce/staged.h"

#include <algorithm>

#include "device/segments.h"

namespace isoshard {
namespace {

std::int64_t element_bytes(at::ScalarType dtype) {
  return dtype == kUnused ? 0 : static_cast<std::int64_t>(c10::elementSize(dtype));
}

// One piece of each parameter, end to end.
std::vector<ByteRange> lay_out(const std::vector<std::int64_t>& elements, const std::vector<at::ScalarType>& dtypes) {
  std::vector<ByteRange> pieces;
  for (std::size_t index = 0; index < dtypes.size(); ++index) {
    pieces.push_back(
        {pieces.empty() ? 0 : aligned(pieces.back().end()), elements[index] * element_bytes(dtypes[index])});
  }
  return pieces;
}

std::int64_t bytes_of_all(const std::vector<ByteRange>& pieces) {
  return pieces.empty() ? 0 : aligned(pieces.back().end());
}

// By parameter, in the pieces of the ranks from `first` on, `stride` apart.
std::vector<std::int64_t> count_elements(const Cut& cut, int first, int stride) {
  std::vector<std::int64_t> elements(cut.parameters());
  for (std::size_t index = 0; index < elements.size(); ++index) {
    for (int rank = first; rank < cut.ranks(); rank += stride) elements[index] += cut.piece(index, rank).count;
  }
  return elements;
}

// Of a sum over the ranks from `first` up to `end`.
std::vector<at::ScalarType> dtypes_of_sum(const ByRank<ReadyGradients>& ready, int first, int end,
                                          const std::vector<at::ScalarType>& sum_dtypes) {
  std::vector<at::ScalarType> dtypes(sum_dtypes.size(), kUnused);
  for (const auto& run : ready.runs()) {
    for (std::size_t index = 0; run.first < end && first < run.end && index < dtypes.size(); ++index) {
      if (run.value.has_term_or_earlier_sum(index)) dtypes[index] = sum_dtypes[index];
    }
  }
  return dtypes;
}

}  // namespace

std::vector<Branch> branches_of_cell(const ReductionTree& tree, const TreePlace& place, int cell_number, int cell) {
  const std::int64_t span = place.branch * (cell / place.team);
  const std::int64_t first = place.first + cell_number * span;
  std::vector<Branch> branches = branches_within(tree, first, first + span, place.branch);
  for (Branch& branch : branches) branch.is_folded = branch.is_folded || place.team > 1;
  return branches;
}

StagedPlan::StagedPlan(const Cut& cut, const ByRank<ReadyGradients>& ready, const ReductionTree& tree,
                       const std::vector<at::ScalarType>& sum_dtypes, int rank, int cell)
    : rank_(rank), cell_(cell), cells_(cut.ranks() / cell) {
  plan_within_cell(cut, ready);
  if (cells_ == 1 || !ready.front().place.ends_branch) return;
  std::vector<std::int64_t> received = plan_arrivals(cut, ready, tree, sum_dtypes);
  between_cells_ = std::make_shared<Splits>(plan_sends(cut), std::move(received));
}

// Each parameter's pieces lie end to end, so that they add up as one tensor.
void StagedPlan::plan_within_cell(const Cut& cut, const ByRank<ReadyGradients>& ready) {
  const Dtypes& own = ready[rank_].dtypes;
  std::vector<std::vector<Segment>> by_parameter(own.size());
  std::vector<std::int64_t> sent;
  std::int64_t start = 0;
  for (int member = 0; member < cell_; ++member) {
    const std::vector<ByteRange> pieces = lay_out(count_elements(cut, member, cell_), own);
    for (std::size_t index = 0; index < own.size(); ++index) {
      const std::int64_t width = element_bytes(own[index]);
      std::int64_t place = start + pieces[index].offset;
      for (int folder = member; folder < cut.ranks(); folder += cell_) {
        const Rows piece = cut.piece(index, folder);
        add_piece(by_parameter[index], {index, piece.count * width, 1, piece.first * width, 0, place, 0});
        place += piece.count * width;
      }
    }
    start += sent.emplace_back(bytes_of_all(pieces));
  }
  for (const auto& segments : by_parameter)
    term_segments_.insert(term_segments_.end(), segments.begin(), segments.end());

  const int first_member = rank_ - rank_ % cell_;
  const std::vector<std::int64_t> elements = count_elements(cut, rank_ % cell_, cell_);
  std::vector<std::int64_t> received(cell_);
  for (const auto& run : ready.runs()) {
    const int first = std::max(run.first - first_member, 0);
    const int count = std::min(run.end - first_member, cell_) - first;
    if (count <= 0) continue;
    from_members_.push_back({first, count, run.value.dtypes, lay_out(elements, run.value.dtypes)});
    std::fill_n(received.begin() + first, count, bytes_of_all(from_members_.back().pieces));
  }
  within_cell_ = std::make_shared<Splits>(std::move(sent), std::move(received));
}

std::vector<std::int64_t> StagedPlan::plan_arrivals(const Cut& cut, const ByRank<ReadyGradients>& ready,
                                                    const ReductionTree& tree, const Dtypes& sum_dtypes) {
  const TreePlace& place = ready.front().place;
  const auto rank_at = [&](std::int64_t k) { return static_cast<int>((k - place.first) / place.branch) * place.team; };
  const std::vector<std::int64_t> elements = count_elements(cut, rank_, cut.ranks());
  std::vector<std::int64_t> received(cells_);
  for (int cell = 0; cell < cells_; ++cell) {
    std::vector<std::pair<Branch, Dtypes>> terms;
    if (const ReadyGradients& member = ready[cell * cell_ + rank_ % cell_]; member.has_replica_sums) {
      const std::int64_t first = place.first + std::int64_t{cell} * cell_;
      terms.push_back({{first, first, 0, /*is_folded=*/true}, member.earlier_dtypes});
    }
    for (const Branch& branch : branches_of_cell(tree, place, cell, cell_)) {
      const int first = rank_at(branch.first);
      terms.emplace_back(branch, branch.is_folded ? dtypes_of_sum(ready, first, rank_at(branch.end), sum_dtypes)
                                                  : ready[first].dtypes);
    }
    for (const auto& term : terms) {
      const Branch& branch = term.first;
      const Dtypes& dtypes = term.second;
      const auto goes_on = [&](const Run& run) {
        return run.dtypes == dtypes && run.branches.level == branch.level &&
               run.branches.is_folded == branch.is_folded &&
               run.branches.first + run.count * tree.span(branch.level) == branch.first;
      };
      if (from_cells_.empty() || !goes_on(from_cells_.back())) {
        from_cells_.push_back({static_cast<int>(spots_.size()), 0, dtypes, lay_out(elements, dtypes), branch});
      }
      Run& run = from_cells_.back();
      ++run.count;
      run.branches.end = branch.end;
      spots_.push_back({cell, received[cell]});
      received[cell] += bytes_of_all(run.pieces);
      if (cell != rank_ / cell_) continue;
      own_branches_.push_back(branch);
      own_dtypes_.push_back(dtypes);
    }
  }
  return received;
}

std::vector<std::int64_t> StagedPlan::plan_sends(const Cut& cut) {
  const std::size_t parameters = cut.parameters();
  std::vector<std::vector<Segment>> by_source(own_branches_.size() * parameters);
  std::vector<std::int64_t> done(parameters);  // In elements.
  std::vector<std::int64_t> sent;
  std::int64_t place = 0;
  for (int folder = rank_ % cell_; folder < cut.ranks(); folder += cell_) {
    const std::vector<std::int64_t> elements = count_elements(cut, folder, cut.ranks());
    const std::int64_t start = place;
    for (std::size_t branch = 0; branch < own_branches_.size(); ++branch) {
      const std::vector<ByteRange> pieces = lay_out(elements, own_dtypes_[branch]);
      for (std::size_t index = 0; index < parameters; ++index) {
        const std::size_t source = branch * parameters + index;
        const std::int64_t offset = done[index] * element_bytes(own_dtypes_[branch][index]);
        add_piece(by_source[source], {source, pieces[index].size, 1, offset, 0, place + pieces[index].offset, 0});
      }
      place += bytes_of_all(pieces);
    }
    std::transform(done.begin(), done.end(), elements.begin(), done.begin(), std::plus());
    sent.push_back(place - start);
  }
  for (const auto& segments : by_source) sum_segments_.insert(sum_segments_.end(), segments.begin(), segments.end());
  return sent;
}

Work StagedPlan::send_within_cell(const std::vector<at::Tensor>& terms, c10::Device device, Communicator& cell) const {
  return cell.all_to_all(within_cell_, device,
                         [&](const at::Tensor& parcels) { pack(term_segments_, terms, parcels); });
}

Pieces StagedPlan::terms_within_cell(const Arrival& arrival) const {
  Pieces terms(from_members_.front().dtypes.size());
  for (const Run& run : from_members_) {
    for (std::size_t index = 0; index < terms.size(); ++index) {
      if (run.dtypes[index] == kUnused) continue;
      terms[index].emplace_back(arrival.bytes, arrival.starts, run.first, run.count, run.pieces[index],
                                run.dtypes[index]);
    }
  }
  return terms;
}

Work StagedPlan::send_between_cells(const std::vector<at::Tensor>& earlier, const std::vector<Terms>& sums,
                                    std::int64_t origin, c10::Device device, Communicator& cells) const {
  std::vector<at::Tensor> sources(own_branches_.size() * sums.size());
  for (std::size_t index = 0; index < sums.size(); ++index) {
    if (!earlier.empty() && earlier[index].defined()) sources[index] = earlier[index];
    for (const PartialSum& sum : sums[index]) {
      const auto is_earlier = [&](const Branch& branch) { return origin + branch.end <= sum.first; };
      std::size_t branch =
          std::partition_point(own_branches_.begin(), own_branches_.end(), is_earlier) - own_branches_.begin();
      for (int term = 0; term < sum.run.count(); ++term, ++branch) {
        sources.at(branch * sums.size() + index) = sum.run.term(term).to(own_dtypes_.at(branch)[index]);
      }
    }
  }
  return cells.all_to_all(between_cells_, device,
                          [&](const at::Tensor& parcels) { pack(sum_segments_, sources, parcels); });
}

std::vector<Terms> StagedPlan::sums_between_cells(const Arrival& arrival, std::int64_t origin) const {
  const auto starts = std::make_shared<std::vector<std::int64_t>>();
  for (const Spot& spot : spots_) starts->push_back((*arrival.starts)[spot.cell] + spot.offset);
  std::vector<Terms> sums(from_cells_.front().dtypes.size());
  for (const Run& run : from_cells_) {
    const Branch& branches = run.branches;
    for (std::size_t index = 0; index < sums.size(); ++index) {
      if (run.dtypes[index] == kUnused) continue;
      sums[index].push_back({TermRun(arrival.bytes, starts, run.first, run.count, run.pieces[index], run.dtypes[index]),
                             origin + branches.first, branches.level, branches.is_folded || branches.level > 0});
    }
  }
  return sums;
}

}  // namespace isoshard
