"""Imitation learning from turns that a teacher policy has labeled, shared by training methods and rule extractors."""
