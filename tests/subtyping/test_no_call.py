from qulymph.subtyping.no_call import TOO_CLOSE, UNTESTED, NoCall, NoCallReason, resolve_no_call
from qulymph.subtyping.training_record import TrainingRecord


def test_model_without_a_recorded_test_against_chance_makes_no_call():
    record = TrainingRecord(qulymph_version="0.2.0", case_count=6)
    assert resolve_no_call(record, None) == UNTESTED


def test_stored_message_is_parsed_to_its_reason():
    assert NoCall.from_message(None) is None
    assert NoCall.from_message(TOO_CLOSE.message).reason is NoCallReason.TOO_CLOSE
    assert NoCall.from_message("No tissue was found.").reason is NoCallReason.OTHER
