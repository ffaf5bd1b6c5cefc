"""A state-space model behind TaoTrain's calling contract."""
