#include "schedule/replayer.h"

#include "kernels/hash.h"

namespace isoshard {

const Request* Replayer::next_request() const {
  const bool has_more = replayed_ && !was_abandoned_ && next_round_ < replayed_->rounds.size();
  return has_more ? &(*replayed_->rounds[next_round_])[network_.rank()] : nullptr;
}

Round Replayer::follow(const Request& request, const std::optional<Opening>& opening) {
  if (!replayed_ && expected_) begin_replay(std::exchange(expected_, {}), 0);
  const Request* const recorded = next_request();
  if (recorded == nullptr || opening.has_value() != (next_round_ == 0) || request != *recorded) return nullptr;
  if (opening) forecast_.observe(opening->key);
  return replayed_->rounds[next_round_++];
}

void Replayer::begin_replay(RecordingRef recording, std::size_t next_round) {
  replayed_ = std::move(recording);
  next_round_ = next_round;
  transfers_before_ = network_.meter().traffic.transfers;
  was_abandoned_ = false;
  ++passes_;
}

// A forward that never began is the forecast's mistake, and not the recording's.
void Replayer::leave(bool ran_to_the_end) {
  if (!ran_to_the_end && next_round_ > 0) library_for(replayed_->is_backward).note_left(replayed_->key);
  replayed_.reset();
}

void Replayer::cancel_expected() {
  expected_.reset();
  forecast_.lose_place();
}

std::int64_t Replayer::offer(const Opening& opening, const Request& request) const {
  // Without the store, ranks could not count gradients that the graph promised and that never came.
  if (opening.is_backward && !network_.roll_call().is_possible()) return 0;
  const RecordingRef recording = (opening.is_backward ? backwards_ : forwards_).find(opening.key);
  return recording && !recorded_ && (*recording->rounds.front())[network_.rank()] == request ? recording->id : 0;
}

void Replayer::note_round(const Round& round, const std::optional<Opening>& opening, bool replays) {
  const Request& first = round->front();
  forecast_.observe(opening && !opening->is_backward ? opening->key : Forecast::kNoForward);
  if (recorded_) {
    // Anything else has a message that would be different the next time, or is another pass's.
    const auto belongs = [&](const Request& request) {
      if (recorded_->is_backward)
        return request.purpose == Purpose::Backward && request.stage != BackwardStage::Sharing;
      return request.purpose == Purpose::Gather || request.purpose == Purpose::EndForward;
    };
    if (opening || !round->all(belongs)) return stop_recording(/*is_repeatable=*/false);
    if (first.purpose != Purpose::EndForward) recorded_->rounds.push_back(round);
  } else if (opening && replays) {
    begin_replay(library_for(opening->is_backward).find(opening->key), 1);
    // Now, since a rank may fail after its last transfer, and the others would never know.
    if (opening->is_backward) arrive_at(Purpose::Backward, forecast_.last_forward());
  } else if (opening) {
    recorded_ = std::make_shared<Recording>(
        Recording{network_.meter().traffic.rounds, opening->key, opening->is_backward, {round}});
    network_.meter().journal = &recorded_->transfers;
    ++passes_;
  } else if (first.purpose == Purpose::Share) {
    arrive_at(first.purpose, std::hash<std::string>()(first.subject));
  } else if (first.purpose == Purpose::Gather) {
    arrive_at(first.purpose, first.needed.id);
  }
}

void Replayer::stop_recording(bool is_repeatable) {
  network_.meter().journal = nullptr;
  Recordings& library = library_for(recorded_->is_backward);
  const RecordingRef recording = std::exchange(recorded_, {});
  is_repeatable ? library.keep(recording) : library.note_irregular(recording->key);
}

void Replayer::arrive_at(Purpose purpose, std::uint64_t detail) {
  forecast_.arrive_at(mix_into(mix_into(1, static_cast<std::uint64_t>(purpose) + 2), detail),
                      /*is_pass=*/purpose != Purpose::Share);
  expected_ = recorded_ ? nullptr : forwards_.find(forecast_.expected_forward());
}

void Replayer::end_forward(PassNumber pass, GroupId root, bool is_repeatable) {
  if (recorded_) stop_recording(is_repeatable && pass == passes_);
  arrive_at(Purpose::EndForward, root);
}

void Replayer::end_backward(PassNumber pass, bool is_repeatable) {
  if (replayed_ && pass == passes_) return leave(/*ran_to_the_end=*/is_repeatable);
  if (recorded_) stop_recording(is_repeatable && pass == passes_);
  arrive_at(Purpose::Backward, forecast_.last_forward());
}

void Replayer::abandon(PassNumber pass) {
  if (pass == 0 || pass != current_pass()) return;
  was_abandoned_ = true;
  if (recorded_) stop_recording(/*is_repeatable=*/false);
}

void Replayer::forget_forwards() {
  if (recorded_) stop_recording(/*is_repeatable=*/false);
  replayed_.reset();
  expected_.reset();
  forwards_ = {};
  forecast_ = {};
}

}  // namespace isoshard
