"""Operations on a set of slides with shared corrections, settings and results."""
