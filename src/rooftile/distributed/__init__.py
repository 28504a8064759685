"""What the ops need of torch.distributed: DTensors as local tensors, and a vocabulary that is split over ranks."""
