from fastai.tabular.all import *

set_seed(17, reproducible=True)
df = pd.DataFrame({"shop": np.random.choice(list("abcde"), 400), "price": np.random.randn(400), "stock": np.random.randn(400)})
df["sold"] = np.where(df.shop.isin(["a", "c"]) + 0.5 * df.stock > df.price, "yes", "no")
dls = TabularDataLoaders.from_df(
    df, procs=[Categorify, Normalize], cat_names=["shop"], cont_names=["price", "stock"], y_names="sold",
    valid_idx=list(range(320, 400)), bs=32, num_workers=0,
)
learn = tabular_learner(dls, layers=[24, 12], config=tabular_config(ps=0.1, embed_p=0.05), metrics=accuracy)
with learn.no_bar(), learn.no_logging():
    learn.fit_one_cycle(5, 1e-2)

model = learn.model
checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {learn.recorder.values[-1][0]:.6f} checksum {checksum:.6f}")
