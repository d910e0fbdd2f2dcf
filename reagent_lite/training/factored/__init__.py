"""The factored learner: one step of policy improvement, only as far as the evidence goes.

With d the discount, which is 0 when the episode ends, and V the behavior policy's value,

    Q(s, a) = E[reward] + E[d] * (the usual next value in s) + E[d * (V(next state) - that usual)]

so an action acts through three parts: the reward, the chance of ending, and the next value. Their
noise differs by orders of magnitude, and in one TD target the noisiest drowns the others.

`network` has the models, which `algorithms.factored` trains. `moments` then reduces the logs to a
regression for each part, on `terms` of the state, some of which `search` finds. `horseshoe` samples
each regression's posterior, and `effects` puts those together.
"""
