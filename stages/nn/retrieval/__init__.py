"""Rank every node for many queries: the metrics mrr, hits@K, recall@K and ndcg@K, and each source's top k.

A score is one chain of float32 multiply-adds over the columns, in their order. Our own kernels compute it so in every
tile and on either device, which BLAS does not promise. Equal rows therefore tie exactly, at any budget.
"""
